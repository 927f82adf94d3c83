"""Harvests a corpus in int8, and trains a top-k sparse autoencoder on one layer's MLP output.

python examples/sparse_autoencoder.py 'corpus/*.jsonl.zst' HuggingFaceTB/SmolLM2-135M-Instruct acts.zarr
"""

import sys

import torch

import probestore as ps

LAYER, HOOK_POINT = -2, "mlp_output"
EXPANSION_FACTOR, ACTIVE_FEATURE_COUNT = 8, 16


def harvest_corpus(corpus: str, model: str, out: str, window: int = 1024) -> ps.Store:
    return ps.harvest(
        corpus, model, out, window=window, layers=LAYER, hook_points=HOOK_POINT, store_dtype="int8", workers=2
    )


def train_autoencoder(
    store: ps.Store, epoch_count: int = 1, batch_size: int = 4096
) -> tuple[torch.nn.Module, list[float]]:
    """Return the encoder and decoder, and each batch's loss: the fraction of its variance that is unexplained."""
    device, width = "cuda" if torch.cuda.is_available() else "cpu", store.widths[HOOK_POINT]
    encoder, decoder = (
        torch.nn.Linear(width, EXPANSION_FACTOR * width),
        torch.nn.Linear(EXPANSION_FACTOR * width, width),
    )
    autoencoder = torch.nn.ModuleDict({"encoder": encoder, "decoder": decoder}).to(device)
    optimizer, losses = torch.optim.Adam(autoencoder.parameters(), lr=2e-3), []
    for epoch in range(epoch_count):
        # A window's first token has activations far larger than the others', so it is left out.
        batches = store.token_batches(LAYER, batch_size, seed=epoch, hook_point=HOOK_POINT, skip_first=1, device=device)
        for batch in batches:
            if len(batch) < batch_size:
                continue
            activations = batch.float()
            features = encoder(activations).relu()
            values, indices = features.topk(ACTIVE_FEATURE_COUNT)
            reconstruction = decoder(torch.zeros_like(features).scatter(1, indices, values))
            loss = (reconstruction - activations).square().mean() / activations.var(0).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return autoencoder, losses


if __name__ == "__main__":
    corpus, model, out = sys.argv[1:]
    _, losses = train_autoencoder(harvest_corpus(corpus, model, out))
    print("Unexplained variance:", *(f"{loss:.3f}" for loss in losses[:: len(losses) // 10 + 1]))
