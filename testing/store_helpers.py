import random
from pathlib import Path

import torch

STATIC_PREFIX = "Say what the review thinks. Review: "
WORDS = ["the", "film", "was", "dull", "bright", "naïve", "and", "too", "long", "東京", "a", "joy"]


def generate_reviews(count, seed=0):
    """Prompts of uneven length that share a prefix, in random order."""
    rng = random.Random(seed)
    return [
        STATIC_PREFIX + " ".join(rng.choices(WORDS, k=rng.randint(1, 6))) + f" #{seed}-{row}" for row in range(count)
    ]


def snapshot_directory(directory):
    """Every file under `directory`, with its bytes."""
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }


def read_shards(store):
    """The bytes of each part's arrays, whichever attempt wrote them."""
    shards = {}
    for path in Path(store.location).glob("part-*/*/c.*"):
        key = (path.parent.parent.name, path.parent.name.partition("-")[2], path.name)
        assert key not in shards, f"two attempts at {key}"
        shards[key] = path.read_bytes()
    return shards


def assert_no_orphaned_files(store):
    paths = list(Path(store.location).rglob("*"))
    assert sum(path.is_file() for path in paths) == store.get_summary()["files"]
    assert all(any(path.iterdir()) for path in paths if path.is_dir())


def is_bitwise_equal(first, second):
    """For bfloat16 tensors."""
    return first.dtype == second.dtype and torch.equal(first.view(torch.int16), second.view(torch.int16))


def compute_reference_states(engine, ids):
    """[layers, tokens, width] block outputs of one ordinary forward pass."""
    states = []
    hooks = [
        block.register_forward_hook(lambda _, __, output: states.append(output[0]))
        for block in engine.model.model.layers
    ]
    with torch.no_grad():
        engine.model(ids[None])
    for hook in hooks:
        hook.remove()
    return torch.stack(states)


def describe_row(answer, row):
    """A behaviour function whose label changes with any type, nested key order or absent key."""
    return repr(sorted(row.items())).encode().hex()
