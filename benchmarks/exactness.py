"""The engine against a plain one-prompt forward pass and plain greedy decoding, on real few-shot prompts."""

import torch

from benchmarks.common import report_results
from benchmarks.workloads import Workload, create_parser, load_engine
from testing.engine_reference import get_row_token_indices, run_plain_pass


def main() -> None:
    options = create_parser(__doc__, rows=32).parse_args()
    engine = load_engine(options)
    workload = Workload.few_shot(engine, "cot-sentiment", options.data / "sentiment-sst2.jsonl", options.rows)
    harvest = engine.harvest(workload.ids, "embed,all", "all", "float32", workload.params, workload.prefix)
    errors, gaps = [], []
    for row, (ids, completion) in enumerate(zip(workload.ids, harvest.completions, strict=True)):
        expected, _ = run_plain_pass(engine.model, ids)
        actual = harvest.activations[:, get_row_token_indices(harvest, row)]
        errors.append(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten())
        # Fed our own tokens, the plain model must like each of them best: then its greedy decoding is the same.
        with torch.inference_mode():
            all_ids = torch.tensor([[*ids.tolist(), *completion.ids[:-1]]])
            logits = engine.model(all_ids, logits_to_keep=len(completion.ids)).logits[0].float()
        gaps.append(logits.max(-1).values - logits[range(len(logits)), list(completion.ids)])
    error, gap = torch.cat(errors), torch.cat(gaps)
    metrics = {
        "prompts": len(workload.ids),
        "largest relative error": error.max().item(),
        "median": error.median().item(),
    }
    metrics |= {"tokens generated": len(gap), "not the plain choice": int((gap > 0).sum())}
    report_results(f"exactness-{engine.dtype}", [metrics | {"largest logit gap there": gap.max().item()}])


if __name__ == "__main__":
    main()
