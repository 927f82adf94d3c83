import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from probestore import kernels

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUBJECTS = ["The film", "Her first novel", "This little restaurant", "The last train home"]
VERDICTS = ["was a joy from start to finish.", "left me cold and a little bored.", "cost 42 dollars, which is fine."]


@pytest.fixture(scope="session")
def hidden_states():
    """Each layer as [prompts, 8 tokens, width]."""
    texts = [f"{subject} {verdict}" for subject in SUBJECTS for verdict in VERDICTS]
    ids = torch.tensor([row[:8] for row in AutoTokenizer.from_pretrained(MODEL)(texts).input_ids])
    with torch.no_grad():
        return AutoModel.from_pretrained(MODEL, dtype=torch.float32)(ids, output_hidden_states=True).hidden_states[1:-1]


def test_folded_standardisation_survives_outlier_channels(cpu_target, hidden_states):
    rng = np.random.default_rng(0)
    worst = 0
    for layer in hidden_states:
        acts = layer.bfloat16()
        exact = acts.double().numpy()
        # Statistics of the last tokens alone, as a probe has them; first tokens then lie thousands of them away.
        mean, scale = exact[:, -1].mean(0), exact[:, -1].std(0) + 1e-6
        standard, weights = (exact - mean) / scale, rng.normal(size=(8, exact.shape[-1])) / exact.shape[-1] ** 0.5
        logits = kernels.score(acts.flatten(0, 1), weights / scale, -(weights / scale) @ mean).numpy()
        error = np.abs(logits.reshape(*exact.shape[:2], 8) - standard @ weights.T)
        worst = max(worst, error[:, -1].max())
        assert (error <= 4 * 2.0**-24 * ((np.abs(exact) + np.abs(mean)) / scale) @ np.abs(weights.T)).all()
    assert max(layer.abs().max() for layer in hidden_states) > 10_000
    assert worst < 1e-4  # of logits whose spread is about 1
