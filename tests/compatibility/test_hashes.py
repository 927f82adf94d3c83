"""Golden values, computed by commit 0ecdbc7. A change in one makes existing stores or guards unusable."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
import transformers

import probestore as ps

TOKENIZER_HASH = "870675ff34550b493f54bd868b725bfef82cfb0ddab210e0533f9d20d53827a3"
MARKER = "probestore wrote this folder, and replaces the files in it.\n"


def harvest_attributes(model, directory, **options):
    ps.harvest(["Hello"], model, directory / "new.zarr", device="cpu", **options)
    return json.loads((directory / "new.zarr" / "zarr.json").read_text())["attributes"]


@pytest.fixture
def checkpoints(format1):
    """The sharded checkpoint with a tokenizer, and the adapter with the path of this copy's base model."""
    shutil.copytree(format1 / "model", format1 / "sharded", dirs_exist_ok=True)
    (format1 / "sharded" / "model.safetensors").unlink()
    config_file = format1 / "adapter" / "adapter_config.json"
    config = json.loads(config_file.read_text()) | {"base_model_name_or_path": str(format1 / "model")}
    config_file.write_text(json.dumps(config))
    return format1


@pytest.mark.parametrize(
    ("name", "weights_hash"),
    [
        ("model", "29cfe63650376c37822e850ddce1c876a7233430f5adbd3f9de833528e8c36af"),
        ("sharded", "ec8ae5150618224ac670333c5a4507eae1a43726a280da15f114d1de11c3e019"),
        ("adapter", "77247ae6feafb2207780e15d908c0287215d2dc98a4b75a87102cf6b7297d18a"),
    ],
)
def test_hashes_of_checkpoint_files(checkpoints, name, weights_hash):
    settings = harvest_attributes(checkpoints / name, checkpoints)["settings"]
    assert (settings["weights"], settings["tokenizer"]) == (weights_hash, TOKENIZER_HASH)


@pytest.mark.parametrize(
    ("name", "weights_hash"),
    [
        ("model", "505e34786f87a7a2b62e86dc47563a3bab85bed9d21a4df671ff4fd4bea6ee69"),
        ("adapter", "f8e7ac30716ba361850821349392c0fe267773bf559e523897273c366a520d8f"),
    ],
)
def test_hashes_of_loaded_models(checkpoints, name, weights_hash):
    model = transformers.AutoModelForCausalLM.from_pretrained(str(checkpoints / name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints / "model")
    settings = harvest_attributes(model, checkpoints, tokenizer=tokenizer)["settings"]
    assert (settings["weights"], settings["tokenizer"]) == (weights_hash, TOKENIZER_HASH)


@pytest.mark.parametrize(
    ("options", "fingerprint"),
    [
        ({}, "eda4ecf23d9e2e36b4fb1f77e300766f2c3adb3df464949b5aec2d707f9d156a"),
        (
            {"layers": "embed,1", "tokens": "last", "max_new_tokens": 4, "stop": "x", "checkpoints": [2]},
            "85ad9772573c4a131f1149cf3a48688b07f2739349b0cc53c9523408b06ef189",
        ),
    ],
)
def test_fingerprint(format1, options, fingerprint):
    assert harvest_attributes(format1 / "model", format1, **options)["fingerprint"] == fingerprint


def run_and_read_labels(format1, recipe, rows, **options):
    ps.run(recipe, rows, format1 / "model", format1 / "new", workers=1, device="cpu", **options)
    return pq.read_table(format1 / "new" / "analysis" / "labels.parquet", columns=["group", "split"]).to_pydict()


def test_chat_prompt_hashes_splits_and_marker_of_a_new_run(format1, rows):
    indices = [index for index in range(150) if rows[index]["messages"][-1]["role"] == "user"]
    actual = run_and_read_labels(format1, format1 / "recipe.toml", [rows[index] for index in indices])
    expected = pq.read_table(format1 / "run" / "analysis" / "labels.parquet", columns=["group", "split"])
    assert actual == expected.take(indices).to_pydict()
    assert (actual["group"][0], actual["split"][0]) == (-9191663828652371143, "select")
    assert (format1 / "new" / "analysis" / "README.txt").read_text() == MARKER


@pytest.mark.parametrize(
    ("options", "groups", "split_initials"),
    [
        ({}, [1462774221563749453, 4270783464701444454], "te ca se tr tr te tr te ca te tr tr ca tr tr ca"),
        (
            {"group": "user", "seed": 7},
            [-2154323839509668929, -3068554161859749486],
            "ca tr te tr te tr te tr te tr tr tr tr tr ca tr",
        ),
    ],
)
def test_text_prompt_hashes_group_hashes_and_splits(format1, options, groups, split_initials):
    recipe = format1 / "text.toml"
    recipe.write_text('template = "Text: {{ text }}"\n[behavior]\nkind = "column"\ncolumn = "label"\n')
    rows = [{"text": f"naïve {index}", "user": f"u{index}", "label": "ab"[index % 2]} for index in range(100)]
    labels = run_and_read_labels(format1, recipe, rows, **options)
    assert labels["group"][:2] == groups
    assert " ".join(split[:2] for split in labels["split"][:16]) == split_initials
