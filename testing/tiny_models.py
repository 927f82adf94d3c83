"""Tiny random-weight models with a byte-level tokenizer, so that most tests download nothing."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_SHAPE = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}


def build_tiny_tokenizer():
    """One token a byte, after BOS. The one merge (a space, then "t") makes tokens differ at a prefix's boundary."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġt", "<think>"]
    backend = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, [("Ġ", "t")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=CHAT_TEMPLATE
    )


def build_tiny_model(model_type="llama", seed=0, **settings):
    """Settings given as None are left to the architecture's default."""
    settings = {name: value for name, value in (_SHAPE | settings).items() if value is not None}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(settings))).eval()


def save_tiny_model(directory, model_type="llama", seed=0, **settings):
    """Write the model and its tokenizer to `directory`, and return its path."""
    build_tiny_model(model_type, seed, **settings).save_pretrained(directory)
    build_tiny_tokenizer().save_pretrained(directory)
    return str(directory)
