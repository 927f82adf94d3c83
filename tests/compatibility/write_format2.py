"""How `format2/` was written, with the model and rows of `format1/`. It pins format 2, so never write it again.

    python tests/compatibility/write_format2.py /tmp/fixture2 && cp -r /tmp/fixture2 tests/compatibility/format2

`chats.zarr` has two hook points in int8 with every sampled token, `windows.zarr` has compressed windows, and `guard/`
is a run's guard. `expected.json` has what was read from them and served.
"""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import probestore as ps

HOOK_POINTS = ["residual", "mlp_output"]
DOCUMENTS = ["The first document has several windows.", "Short.", "Ünïcode in a third one, which is appended."]
CHAT_OPTIONS = {"hook_points": HOOK_POINTS, "store_dtype": "int8", "checkpoints": "all", "max_new_tokens": 3}
CHAT_OPTIONS |= {"temperature": 0.8, "sampling_seed": 5, "workers": 1, "device": "cpu"}
WINDOW_OPTIONS = {"window": 16, "layers": 1, "compress": True, "workers": 1, "device": "cpu"}


def describe_store(store):
    return {
        "records": store.records.to_pylist(),
        "rows": [
            {
                "token_ids": store.token_ids(row).tolist(),
                "roles": store.token_roles(row),
                "offsets": store.token_offsets(row).tolist(),
                "state_sums": [
                    store.activations(row=row, layer=1, hook_point=name).double().sum(1).tolist()
                    for name in store.widths
                ],
                "last": store.last(1, [row]).double()[0].tolist(),
            }
            for row in range(len(store))
        ],
    }


def write_fixture(directory):
    format1 = shutil.copytree(Path(__file__).parent / "format1", directory / "format1")
    rows, model = list(map(json.loads, (format1 / "rows.jsonl").read_text().splitlines())), format1 / "model"
    ps.run(format1 / "recipe.toml", rows[:500], model, directory / "run", target=0.93, workers=1, sweeps=False)
    guard = ps.Guard.load(shutil.copytree(directory / "run" / "guard", directory / "guard"))
    expected = {
        "chats": describe_store(ps.harvest(rows[:4], model, directory / "chats.zarr", **CHAT_OPTIONS)),
        "windows": describe_store(ps.harvest(DOCUMENTS[:2], model, directory / "windows.zarr", **WINDOW_OPTIONS)),
        "served": [asdict(result) for result in guard.generate(rows[500:])],
    }
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree(format1)
    shutil.rmtree(directory / "run")


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
