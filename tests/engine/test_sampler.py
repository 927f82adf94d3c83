import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from probestore import ProbestoreError
from probestore.engine import Request, SamplingParams
from probestore.engine.completion import CompletionBuilder, Detokenizer
from probestore.engine.request import derive_random_key
from probestore.engine.sampler import Sampler, filter_logits
from testing.engine_reference import build_tiny_engine, to_token_ids

PROMPT = np.array([3, 5, 5, 11, 20], np.int32)
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 7},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 0.9, "min_p": 0.1},
    {"temperature": 1.0, "repetition_penalty": 1.8},
    {"temperature": 0.8, "top_k": 12, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3},
]


def create_request(params, key=0, generated=()):
    output = CompletionBuilder(PROMPT, params, Detokenizer(None, frozenset()))
    output.ids += generated
    return Request(PROMPT, params, output, 1, random_key=key)


def process_with_transformers(logits, params, token_ids=PROMPT):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
        transformers.TemperatureLogitsWarper(params.temperature),
        transformers.TopKLogitsWarper(params.top_k or logits.shape[1]),
        transformers.TopPLogitsWarper(params.top_p),
        transformers.MinPLogitsWarper(params.min_p),
    ]
    return transformers.LogitsProcessorList(processors)(torch.tensor(token_ids).long()[None], logits.clone())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("settings", SETTINGS)
def test_the_distribution_is_that_of_transformers(settings, device):
    params, logits = SamplingParams(9, **settings), 1.5 * torch.randn(1, 24, generator=torch.Generator().manual_seed(0))
    # Consecutive keys and steps are the hardest case for a hash.
    requests = [create_request(params, key, [7] * step) for key in range(2000) for step in range(1, 6)]
    tokens, logprobs = Sampler().sample(logits.expand(len(requests), -1).to(device), requests).cpu()
    expected = process_with_transformers(logits, params, [*PROMPT, 7]).double().softmax(-1)[0].numpy() * len(requests)
    counts = np.bincount(tokens.long(), minlength=24)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
    torch.testing.assert_close(logprobs.float(), logits[0].log_softmax(-1)[tokens.long()])


def test_successive_tokens_are_independent():
    params, logits = SamplingParams(9, temperature=1.0), torch.zeros(8000, 8)
    first, second = (
        Sampler().sample(logits, [create_request(params, derive_random_key(0, row), ids) for row in range(8000)])[0]
        for ids in ([], [0])
    )
    assert chisquare(np.bincount((8 * first + second).long(), minlength=64)).pvalue > 1e-3


def test_each_row_of_a_mixed_batch_keeps_the_tokens_that_transformers_keeps():
    all_params = [SamplingParams(9, **settings | {"repetition_penalty": 1.0}) for settings in SETTINGS]
    logits = 3 * torch.randn(len(all_params), 5000, generator=torch.Generator().manual_seed(1))
    actual = filter_logits(logits, list(map(create_request, all_params)))
    for row, params in enumerate(all_params):
        expected = process_with_transformers(logits[row : row + 1], params)[0]
        assert torch.equal(actual[row].isfinite(), expected.isfinite())
        torch.testing.assert_close(actual[row].softmax(-1), expected.softmax(-1))


def test_a_greedy_request_stays_greedy_beside_sampled_ones():
    logits = torch.randn(40, 50, generator=torch.Generator().manual_seed(2))
    requests = [create_request(SamplingParams(9, temperature=row % 2 * 5.0), row) for row in range(40)]
    is_argmax = Sampler().sample(logits, requests)[0] == logits.argmax(-1)
    assert is_argmax[::2].all() and not is_argmax[1::2].all()


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_rows_sample_depends_on_the_seed_and_its_index_alone(kind):
    engine, params, rows = build_tiny_engine(kind), SamplingParams(8, temperature=1.0), to_token_ids(*[[5, 6, 7]] * 4)

    def sample(rows, **options):
        return [completion.ids for completion in engine.harvest(rows, -1, "last", params=params, **options).completions]

    samples = sample(rows, seed=3)
    assert len(set(samples)) == 4 and not set(samples) & set(sample(rows, seed=4))
    assert sample([rows[0], *to_token_ids([9, 9])], seed=3, stream_indices=[2, 0])[0] == samples[2]
    assert engine.complete(rows[:1], params)[0].ids != engine.complete(rows[:1], params)[0].ids


def test_a_greedy_penalty_gives_the_tokens_of_generate():
    engine, (ids,) = build_tiny_engine(), to_token_ids([5, 6, 7, 8])
    expected = engine.model.generate(torch.tensor(ids).long()[None], max_new_tokens=30, repetition_penalty=1.7)
    assert engine.complete([ids], SamplingParams(30, repetition_penalty=1.7))[0].ids == tuple(expected[0, 4:].tolist())


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": 1.5},
        {"top_p": 0},
        {"min_p": 2},
        {"repetition_penalty": 0},
    ],
)
def test_an_invalid_setting_is_refused_by_name(setting):
    with pytest.raises(ProbestoreError, match=f"{next(iter(setting))} must be"):
        SamplingParams(9, **setting)
