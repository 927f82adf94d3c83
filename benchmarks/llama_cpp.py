"""llama.cpp as a baseline. It needs the `gguf` package and llama.cpp's programs: see `make llama-cpp`."""

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

_TENSOR_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def write_gguf(model: Any, path: Path, dtype: type[np.floating]) -> None:
    """A Llama's weights for timing only: there is no vocabulary, and the rotary dimensions are not permuted."""
    import gguf

    config, decoder, writer = model.config, model.get_decoder(), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    modules = {"token_embd": decoder.embed_tokens, "output_norm": decoder.norm}
    if not config.tie_word_embeddings:
        modules["output"] = model.lm_head
    for index, block in enumerate(decoder.layers):
        modules |= {f"blk.{index}.{name}": block.get_submodule(path) for path, name in _TENSOR_NAMES.items()}
    for name, module in modules.items():
        weight = module.weight.detach().float().numpy()
        writer.add_tensor(f"{name}.weight", weight.astype(dtype) if weight.ndim == 2 else weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_decode_rate(
    program: Path, gguf_path: Path, prefix_length: int, row_count: int, step_count: int, thread_count: int
) -> float:
    """Tokens a second after a shared prefix, with flash attention on or off, whichever is faster."""
    command = [program, "-m", gguf_path, "-pps", "-kvu", "--output-format", "jsonl", "-t", thread_count]
    command += [
        "-npp",
        prefix_length,
        "-ntg",
        step_count,
        "-npl",
        row_count,
        "-c",
        prefix_length + row_count * step_count,
    ]
    rates = []
    for flash_attention in ("on", "off"):
        result = subprocess.run(
            [*map(str, command), "-fa", flash_attention], capture_output=True, text=True, check=True
        )
        rates += [json.loads(line)["speed_tg"] for line in result.stdout.splitlines() if line.startswith("{")]
    return max(rates)
