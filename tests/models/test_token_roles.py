"""Each token's character range and role."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from probestore.models.tokenizer import PromptTokenizer
from probestore.prompt_types import ROLE_CODES, Chat, TokenPrompt
from testing.tiny_models import build_tiny_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}CONTENT"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}:{{ call.function.arguments | tojson }}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
ROLE_NAMES = {code: name for name, code in ROLE_CODES.items()}
TEXTS = st.lists(st.sampled_from(["a", " t", " ", "\n", "é", "日本", "🙂", "user", "1", "<|end|>", "<s>"])).map("".join)


def build_unigram_tokenizer():
    pieces = ["<s>", "</s>", "<unk>", "▁", "▁t", "user", *"abcdefghijklmnopqrstuvwxyz1é日本🙂<|>\n"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 2))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="never"), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def create_tokenizer(content="{{ message.content }}", tokenizer=None, max_tokens=None):
    tokenizer = tokenizer or build_tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.chat_template = TEMPLATE.replace("CONTENT", content)
    return PromptTokenizer(tokenizer, max_tokens)


def tokenize(tokenizer, prompt):
    rendered = tokenizer.render([prompt], locate_roles=True)
    (tokens,) = tokenizer.tokenize_with_offsets(rendered)
    assert tokens.ids.tolist() == tokenizer.tokenize_prompts(tokenizer.render([prompt]))[0].tolist()
    return rendered[0].text, tokens


def get_role_texts(text, tokens):
    """The text of each run of tokens that have a role."""
    runs = itertools.groupby(zip(tokens.roles.tolist(), tokens.offsets.tolist(), strict=True), lambda item: item[0])
    runs = [(code, [offsets for _, offsets in items]) for code, items in runs if code]
    return [(ROLE_NAMES[code], text[offsets[0][0] : offsets[-1][1]].strip()) for code, offsets in runs]


@pytest.fixture(scope="module", params=[build_tiny_tokenizer, build_unigram_tokenizer])
def trimming_tokenizer(request):
    return create_tokenizer("{{ message.content | trim }}", request.param())


@given(st.lists(st.tuples(st.sampled_from(["system", "user", "assistant", "tool"]), TEXTS), min_size=1, max_size=4))
def test_roles_cover_each_message(trimming_tokenizer, messages):
    text, tokens = tokenize(trimming_tokenizer, [{"role": role, "content": content} for role, content in messages])
    assert get_role_texts(text, tokens) == [(role, content.strip()) for role, content in messages if content.strip()]
    assert (np.diff(tokens.offsets, axis=0) >= 0).all()
    assert tokens.offsets[-1, 1] == len(text)


@given(TEXTS)
def test_plain_text_has_tokenizer_offsets_and_no_roles(trimming_tokenizer, prompt):
    _, tokens = tokenize(trimming_tokenizer, prompt)
    encoding = trimming_tokenizer.backend.encode(prompt, add_special_tokens=not prompt.startswith("<s>"))
    assert list(map(tuple, tokens.offsets.tolist())) == encoding.offsets[: len(tokens.ids)]
    assert not tokens.roles.any()


def test_normalized_text_has_offsets_in_original():
    tokenizer = build_tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    text, tokens = tokenize(create_tokenizer(tokenizer=tokenizer), "e\u0301xy")
    assert [text[start:end] for start, end in tokens.offsets[-2:]] == ["x", "y"]


def test_token_ids_have_offsets_in_their_decoding(trimming_tokenizer):
    ids = trimming_tokenizer.encode(["a t日1"])[0].tolist()
    text, tokens = tokenize(trimming_tokenizer, TokenPrompt(ids))
    pieces = [text[start:end] for start, end in tokens.offsets]
    assert [piece for piece, _ in itertools.groupby(pieces)] == ["<s>", "a", " t", "日", "1"]
    text, tokens = tokenize(trimming_tokenizer, TokenPrompt([*ids[:4], ids[-1]]))  # Cuts the bytes of a character.
    assert text[tokens.offsets[-1, 0] :].endswith("1")
    assert tokens.offsets.max() == len(text)


@pytest.mark.parametrize(
    ("content", "message", "expected"),
    [
        ("{{ message.content.split('</think>')[-1] }}", {"content": "Hm</think>1 high"}, "1 high"),
        ("{{ message.content | upper }}", {"content": "high"}, "HIGH"),
        ("{{ message.content[:4] }}{{ message.content[4:] | upper }}", {"content": "high tide"}, "high TIDE"),
        ("{{ message.content }}", {"content": "High", "reasoning_content": "Hm"}, "Hm)High"),
        ("{{ message.content }}", {"content": [{"type": "text", "text": word} for word in ("Hi", "gh")]}, "High"),
        ("{{ message.content }}", {"tool_calls": [{"function": {"name": "f", "arguments": {"a": "b"}}}]}, 'a": "b'),
    ],
)
def test_roles_follow_template_transformations(content, message, expected):
    chat = [{"role": "user", "content": "1"}, {"role": "assistant"} | message, {"role": "tool", "content": "2"}]
    role_texts = get_role_texts(*tokenize(create_tokenizer(content), chat))
    assert role_texts == [("user", "1"), ("assistant", expected), ("tool", "2")]


def test_continued_message_and_json_tool_result_have_roles():
    chat = [{"role": "developer", "content": "Hi"}, {"role": "tool", "content": {"a": 1}}]
    chat = Chat([*chat, {"role": "assistant", "content": "Hi "}], continue_final_message=True)
    role_texts = get_role_texts(*tokenize(create_tokenizer(), chat))
    assert role_texts == [("system", "Hi"), ("tool", "{'a': 1}"), ("assistant", "Hi")]


def test_truncation_keeps_offsets_in_whole_text():
    tokenizer = create_tokenizer(max_tokens=5)
    chat = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "High"}]
    text, tokens = tokenize(tokenizer, chat)
    (tokens,) = tokenizer.fit_to_context([tokens], truncate=True)
    assert tokens.ids.tolist() == tokenizer.encode([chat], truncate=True)[0].tolist()
    assert [text[start:end] for start, end in tokens.offsets] == ["<s>", "i", "g", "h", "<|end|>"]
    assert get_role_texts(text, tokens) == [("assistant", "igh")]
