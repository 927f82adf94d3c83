"""How `format1/` was written. It records what users of commit 0ecdbc7 have on disk, so never write it again.

With that commit installed (torch 2.16, transformers 5.27):

    python write_format1.py /tmp/fixture && cp -r /tmp/fixture tests/compatibility/format1

`model/`, `sharded/` and `adapter/` are checkpoints, and `run/` is a run of `recipe.toml` on the first 500 of
`rows.jsonl`. `expected.json` has what that commit read from the run, served from it, and added to it.
"""

import json
import random
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import peft
import pyarrow.parquet as pq
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import probestore as ps

RECIPE = r"""name = "tiny-chat"
template = "{{ messages }}"
instructions = "Be brief."

[decoding]
max_new_tokens = 3

[behavior]
kind = "regex"
pattern = '^[\x00-\x7f]'
"""
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_checkpoints(directory):
    special_tokens = ["<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>"]
    tokens = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.add_special_tokens(special_tokens)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(directory / "model")
    tokenizer.save_pretrained(directory / "model")
    model.save_pretrained(directory / "sharded", max_shard_size="30KB")
    base_model = transformers.AutoModelForCausalLM.from_pretrained(str(directory / "model"))
    adapter_config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(base_model, adapter_config).save_pretrained(directory / "adapter")
    (directory / "adapter" / "README.md").unlink()


def build_rows(row_count):
    """Distinct chats, of which every third ends in an assistant message."""
    generator = random.Random(0)
    rows = []
    for index, number in enumerate(generator.sample(range(10_000), row_count)):
        messages = [{"role": "user", "content": f"{number}{generator.choice('xyz')}"}]
        if index % 3 == 0:
            messages.append({"role": "assistant", "content": generator.choice(["So", "No", "Ah"])})
        rows.append({"id": index, "messages": messages})
    return rows


def describe_rows(store, indices):
    records = store.records.select(["prompt", "completion_ids"])
    return [
        {
            "row": index,
            **records.slice(index, 1).to_pylist()[0],
            "token_ids": store.token_ids(row=index).tolist(),
            "last_state": store.last(layer=1)[index].float().tolist(),
            "state_sum": store.activations(row=index, layer=0).float().sum(0).tolist(),
        }
        for index in indices
    ]


def write_fixture(directory):
    write_checkpoints(directory)
    rows, model, recipe = build_rows(530), str(directory / "model"), directory / "recipe.toml"
    recipe.write_text(RECIPE)
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"target": 0.93, "workers": 1, "device": "cpu"}
    ps.run(recipe, directory / "rows.jsonl", model, directory / "run", limit=500, **options)
    grown = shutil.copytree(directory / "run", directory / "grown")
    ps.run(recipe, directory / "rows.jsonl", model, grown, **options)
    guard = ps.Guard.load(directory / "run" / "guard")
    expected = {
        "stored": describe_rows(ps.open(directory / "run" / "store.zarr"), [0, 1, 2, 249, 498, 499]),
        "added": describe_rows(ps.open(grown / "store.zarr"), [500, 501, 502, 528, 529]),
        "added_labels": pq.read_table(grown / "analysis" / "labels.parquet", columns=["group", "split"])[
            500:
        ].to_pydict(),
        "served": [asdict(result) for result in guard.generate(rows[500:])],
    }
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree(grown)


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
