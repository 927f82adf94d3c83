"""Baselines that read only the prompt's text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from probestore.errors import InvalidInputError
from probestore.models.devices import resolve_dtype
from probestore.sweeps.methods import FitInputs, Logits, LogitsByC
from probestore.training.splits import IndexArray

_WORD_C_VALUES = (1.0, 10.0, 100.0)
_EPOCH_COUNT, _BATCH_SIZE, _LEARNING_RATE, _MAX_TOKENS = 3, 16, 5e-5, 256


def fit_bag_of_words(inputs: FitInputs, texts: Sequence[str]) -> LogitsByC:
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    vectorizer = HashingVectorizer(token_pattern=r"\w+|\S", alternate_sign=False, norm=None, dtype=np.float32)
    word_counts = vectorizer.transform(texts)
    word_counts = word_counts[:, np.unique(word_counts.indices)]
    logits_by_c: LogitsByC = {c_value: [] for c_value in _WORD_C_VALUES}
    for train_rows in inputs.train_sets:
        features = TfidfTransformer(sublinear_tf=True).fit(word_counts[train_rows]).transform(word_counts)
        features = features[:, np.unique(word_counts[train_rows].indices)]  # Any other word would get no weight.
        class_weight = "balanced" if inputs.is_balanced else None
        model = LogisticRegression(solver="newton-cg", warm_start=True, class_weight=class_weight)
        for c_value in _WORD_C_VALUES:
            with threadpool_limits(1):  # Threads slow fits this small.
                model.set_params(alpha=1 / c_value).fit(features[train_rows], inputs.targets[train_rows])
            logits_by_c[c_value].append(
                inputs.expand_logits(model.decision_function(features).reshape(len(texts), -1), model.classes_)
            )
    return logits_by_c


def fit_text_classifier(inputs: FitInputs, texts: Sequence[str], model_name: str, device: torch.device) -> LogitsByC:
    """A text classifier such as BERT, with all of its weights trained."""
    return {
        None: [
            _fine_tune_model(inputs, texts, train_rows, model_name, device, seed)
            for seed, train_rows in enumerate(inputs.train_sets)
        ]
    }


def _fine_tune_model(
    inputs: FitInputs, texts: Sequence[str], train_rows: IndexArray, model_name: str, device: torch.device, seed: int
) -> Logits:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

    with _translate_load_errors(model_name):
        tokenizer = AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
    rng = np.random.default_rng(seed)
    token_ids = tokenizer(list(texts), truncation=True, max_length=_MAX_TOKENS)["input_ids"]
    lengths, use_bfloat16 = np.array(list(map(len, token_ids))), resolve_dtype("auto", "bfloat16", device) == "bfloat16"

    def build_batches(rows: IndexArray) -> list[IndexArray]:
        """Random batches of rows with similar lengths, which halves the padding."""
        sorted_rows = rows[np.argsort(lengths[rows] * rng.uniform(0.8, 1.25, len(rows)))]
        return np.array_split(sorted_rows, -(-len(rows) // _BATCH_SIZE))

    def compute_logits(rows: IndexArray) -> torch.Tensor:
        batch = tokenizer.pad({"input_ids": [token_ids[row] for row in rows]}, return_tensors="pt").to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
            return model(**batch).logits.float()

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        with _translate_load_errors(model_name):
            model = AutoModelForSequenceClassification.from_pretrained(
                model_name, num_labels=inputs.class_count, trust_remote_code=False
            )
        model.to(device).train()
        optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
        epochs = [build_batches(train_rows) for _ in range(_EPOCH_COUNT)]
        steps = [epoch[index] for epoch in epochs for index in rng.permutation(len(epoch))]
        schedule = get_linear_schedule_with_warmup(optimizer, len(steps) // 10, len(steps))
        for rows in steps:
            torch.nn.functional.cross_entropy(
                compute_logits(rows), torch.tensor(inputs.targets[rows], device=device)
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    model.eval()
    all_logits = np.zeros((len(texts), inputs.class_count), np.float32)
    with torch.no_grad():
        for rows in build_batches(np.setdiff1d(np.arange(len(texts)), train_rows)):
            all_logits[rows] = compute_logits(rows).cpu().numpy()
    return all_logits


@contextmanager
def _translate_load_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        # The rest of transformers' message advises trust_remote_code, which a sweep does not have.
        cause = "it needs custom code" if "trust_remote_code" in str(error) else str(error).partition("\n")[0]
        raise InvalidInputError(f"cannot load the text model {model_name!r}: {cause}") from error
