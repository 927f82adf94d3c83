"""The model type and settings of a tiny model of each architecture, by the path that it takes in the engine."""

MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 16}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
GEMMA4 |= {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8}
OWN_HEADS = {"num_key_value_heads": None}

PACKED = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 8}),
    "qwen2": ("qwen2", MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-moe": ("qwen3_moe", EXPERTS),
    "gemma": ("gemma", {"head_dim": 8}),
    "gemma2": ("gemma2", MIXED | {"head_dim": 8, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", MIXED | {"head_dim": 8}),
    "phi": ("phi", {}),
    "phi3": ("phi3", {"sliding_window": 8}),
    "phi3-longrope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 20}),
    "gpt2": ("gpt2", OWN_HEADS),
    "gpt-neox": ("gpt_neox", OWN_HEADS),
    "olmo2": ("olmo2", {}),
    "granite": ("granite", {"logits_scaling": 0.5, "attention_multiplier": 0.2}),
    "cohere2": ("cohere2", MIXED),
    "starcoder2": ("starcoder2", {"sliding_window": 8}),
    "smollm3": ("smollm3", {}),
    "gpt-oss": ("gpt_oss", MIXED | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "gemma4": ("gemma4_text", GEMMA4),
    "gemma4-shared-keys": ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 2}),
}
FALLBACK = {
    "bloom": ("bloom", OWN_HEADS),
    "falcon": ("falcon", OWN_HEADS),
    "mamba": ("mamba", {"state_size": 4}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"]}),
    "qwen3.5": (
        "qwen3_5_text",
        {"head_dim": 8, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    ),
}
