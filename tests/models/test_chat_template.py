"""Chats to token ids, on templates with the constructs of current models."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors

from probestore import ProbestoreError
from probestore.data import Template, read_rows
from probestore.data.prompts import get_raw_prompts
from probestore.models.tokenizer import PromptTokenizer
from probestore.prompt_types import Chat
from testing.tiny_models import build_tiny_tokenizer

TEMPLATE = (
    "{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if thinking is false %}(no){% endif %}{% endif %}"
)
USER, REPLY = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "High"}
CALL = {"type": "function", "function": {"name": "get_tide", "arguments": {"port": None, "day": 3}}}
TOOLS = [{"type": "function", "function": {"name": "get_tide"}}]
PARTS = [{"type": "text", "text": "Ti"}, {"type": "input_text", "text": "de?"}]


def create_prompt_tokenizer(template=TEMPLATE, tokenizer=None, config=None):
    tokenizer = tokenizer or build_tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.add_tokens(["<call>", "ordinary"])
    tokenizer.chat_template = template
    return PromptTokenizer(tokenizer, None, config)


def encode_row(prompt_tokenizer, row, **options):
    return prompt_tokenizer.encode(get_raw_prompts(read_rows([row])), **options)[0].tolist()


@pytest.fixture(scope="module")
def prompt_tokenizer():
    return create_prompt_tokenizer()


@pytest.mark.parametrize("serialize", [lambda value: value, json.dumps])
@pytest.mark.parametrize("messages", [[USER], [USER, REPLY], [USER, REPLY | {"tool_calls": [CALL]}]])
def test_row_gets_ids_of_apply_chat_template(prompt_tokenizer, messages, serialize):
    row = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"thinking": False}}
    expected = prompt_tokenizer.tokenizer.apply_chat_template(
        messages, tools=TOOLS, thinking=False, add_generation_prompt=len(messages) == 1
    )
    row = {key: serialize(value) for key, value in row.items()}
    assert encode_row(prompt_tokenizer, row) == expected["input_ids"]
    assert prompt_tokenizer.encode(Template("{{ messages }}").render([row]))[0].tolist() == expected["input_ids"]


def test_only_prefill_is_continued(prompt_tokenizer):
    assert prompt_tokenizer.render_prompt([USER, REPLY]).endswith("High<|end|>")
    assert prompt_tokenizer.render_prompt(Chat([USER, REPLY], continue_final_message=True)).endswith("High")
    (prompt,) = Template([{"role": "user", "content": "{{ text }}"}, REPLY]).render([{"text": "Tide?"}])
    assert prompt_tokenizer.render_prompt(prompt).endswith("High")
    with pytest.raises(ProbestoreError, match=r"row 0 .* would drop the tool_calls"):
        prompt_tokenizer.render_prompt(Chat([USER, REPLY | {"tool_calls": [CALL]}], continue_final_message=True))


def test_date_is_fixed():
    date = "{% if strftime_now is defined %}{{ show() }}{% else %}26 Jul 2024{% endif %}"
    macro = "  {% macro show() %}{{ strftime_now('%d %b %Y, %B %-d, %Y-%m-%d %A 100%%d') }}{% endmacro %}"
    text = create_prompt_tokenizer(macro + date + TEMPLATE).render_prompt([USER])
    assert text.startswith("01 Jan 2025, January 1, 2025-01-01 Wednesday 100%d<|start|>")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ message.content }}", "Tide?"),
        ("{{ message.content | trim }}", "Tide?"),
        ("{{ '' + message.content }}", "Tide?"),
        ("{{ message.content if message.content is string else '' }}", "Tide?"),
        ("{{ message.content if message.content is string else message.content | tojson }}", "Tide?"),
        ("{{ message.content if message.content is string else message.content[0].text }}", "Tide?"),
        ("{% for part in message.content if part.type == 'text' %}({{ part.text }}){% endfor %}", "(Ti)(de?)"),
    ],
)
def test_text_parts_reach_prompt(content, expected):
    prompt_tokenizer = create_prompt_tokenizer(TEMPLATE.replace("{{ message.content }}", content))
    assert (
        prompt_tokenizer.render_prompt([USER | {"content": PARTS}])
        == f"<|start|>user\n{expected}<|end|><|start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [USER | {"content": [*PARTS, {"type": "image_url", "image_url": "a.png"}]}]}, "'image_url'"),
        ({"messages": [USER | {"content": [{"type": "input_audio", "input_audio": "AA"}]}]}, "'input_audio'"),
        ({"messages": [USER | {"content": [{"image": "a.png"}]}]}, "'image'"),
        ({"messages": [USER | {"images": ["AA"]}]}, "'images'"),
        ({"conversations": [{"from": "human", "value": "<image> What?"}], "image": "a.png"}, "'image'"),
        ({"messages": [USER], "chat_template_kwargs": {"chat_template": "x"}}, "cannot set 'chat_template'"),
        ({"messages": [USER], "chat_template_kwargs": "{"}, "must be a JSON object"),
        ({"messages": [USER], "tools": "hammer"}, "must be a list"),
    ],
)
def test_unsupported_row_is_refused_by_index(prompt_tokenizer, row, message):
    with pytest.raises(ProbestoreError, match=message) as raised:
        prompt_tokenizer.encode(get_raw_prompts(read_rows([{"messages": [USER]}, row])))
    assert "row 1 " in str(raised.value)


@pytest.mark.parametrize(
    ("row", "omitted"),
    [
        ({"messages": [USER], "tools": TOOLS}, "tools"),
        ({"messages": [USER, REPLY | {"tool_calls": [CALL]}]}, "tool call 0 of message 1"),
        ({"messages": [USER, REPLY, {"role": "tool", "content": "Tide"}]}, "message 2"),
    ],
)
def test_value_that_template_omits_is_refused(row, omitted):
    template = "{% for message in messages if message.role != 'tool' %}{{ message.content }}{% endfor %}"
    with pytest.raises(ProbestoreError, match=f"row 0 .* omits {omitted}"):
        encode_row(create_prompt_tokenizer(template), row)


def test_template_may_remove_earlier_reasoning_and_unused_variable_is_reported(caplog):
    prompt_tokenizer = create_prompt_tokenizer(
        TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]")
    )
    chat = Chat([USER, REPLY | {"content": "<think>Hm</think>High"}, USER], {"thinkng": False})
    assert prompt_tokenizer.render_prompt(chat) == prompt_tokenizer.render_prompt([USER, REPLY, USER])
    assert caplog.text.count("does not use 'thinkng'") == 1


def test_sharegpt_row_equals_its_openai_form(prompt_tokenizer):
    turns = [("human", "Tide?"), ("function_call", json.dumps(CALL["function"])), ("observation", "4"), ("gpt", "High")]
    row = {"system": "Be brief.", "conversations": [{"from": speaker, "value": value} for speaker, value in turns]}
    messages = [
        {"role": "system", "content": "Be brief."},
        USER,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "4"},
        REPLY,
    ]
    assert encode_row(prompt_tokenizer, row) == encode_row(prompt_tokenizer, {"messages": messages})
    assert Template("{{ messages }}").render([row]) == [messages]


@given(
    pieces=st.lists(st.sampled_from(["<|end|>", "<|start|>", "<call>", "</s>", "<|", "end|>", " t", "é"]), min_size=1),
    role=st.sampled_from(["user", "tool"]),
    as_parts=st.booleans(),
)
def test_control_token_spelling_stays_text(prompt_tokenizer, pieces, role, as_parts):
    text = "".join(pieces)
    content = [{"type": "text", "text": piece} for piece in pieces] if as_parts else text
    token_ids = prompt_tokenizer.encode([[{"role": role, "content": content}]])[0].tolist()
    control_tokens = [token for token in map(prompt_tokenizer.backend.id_to_token, token_ids) if len(token) > 2]
    assert control_tokens == ["<|start|>", "<|end|>", "<|start|>"]
    assert prompt_tokenizer.decode(token_ids) == f"<|start|>{role}\n{text}<|end|><|start|>assistant\n"


def test_literal_spelling_changes_no_other_token():
    """Metaspace prefixes only the first word, `<|eot|>` strips whitespace, and the Unigram model has `</s>` too."""
    pieces = ["<unk>", "</s>", "▁", *"abcdefghijklmnopqrstuvwxyz</>\n"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, False))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens([AddedToken("<|eot|>", lstrip=True, special=True)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    prompt_tokenizer = create_prompt_tokenizer("a{{ messages[0].content }} <|eot|>b", tokenizer)
    token_ids = prompt_tokenizer.encode([[USER | {"content": "ordinary</s>"}]])[0].tolist()
    tokens = ["▁", "a", "ordinary", *"</s>", "<|eot|>", "b"]
    assert list(map(prompt_tokenizer.backend.id_to_token, token_ids)) == tokens


def test_split_special_tokens_is_kept():
    tokenizer = build_tiny_tokenizer()
    tokenizer.split_special_tokens = True
    prompt_tokenizer = create_prompt_tokenizer(tokenizer=tokenizer)
    for text in ("a</s>b<call>", "<s>a"):
        assert prompt_tokenizer.encode([text])[0].tolist() == tokenizer(text)["input_ids"]
    assert (
        encode_row(prompt_tokenizer, [USER])
        == tokenizer.apply_chat_template([USER], add_generation_prompt=True)["input_ids"]
    )


@pytest.mark.parametrize(
    ("config", "expected"), [(transformers.LlamaConfig(), "<s>Answer:"), (transformers.BertConfig(), "<s>Answer:</s>")]
)
def test_appended_token_is_kept_only_for_masked_lm(config, expected):
    tokenizer = build_tiny_tokenizer()
    special_tokens = [("<s>", 0), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, special_tokens)
    prompt_tokenizer = create_prompt_tokenizer(tokenizer=tokenizer, config=config)
    assert prompt_tokenizer.decode(prompt_tokenizer.encode(["Answer:"])[0].tolist()) == expected
    assert prompt_tokenizer.decode(prompt_tokenizer.encode(["Answer:</s>"])[0].tolist()) == expected + "</s>"
    assert prompt_tokenizer.decode(prompt_tokenizer.tokenize(["Answer:"])[0].tolist()) == "<s>Answer:</s>"
    if config.model_type == "llama":
        with pytest.raises(ProbestoreError, match=r"row 0 .* other token ids"):
            prompt_tokenizer.encode(["Answer:"], rendering_version=1)


def test_token_id_beyond_vocab_size_is_refused():
    prompt_tokenizer = create_prompt_tokenizer(config=transformers.LlamaConfig(vocab_size=260))
    with pytest.raises(ProbestoreError, match=r"row 1 .* id 260 \('<\|start\|>'\).* vocab_size is 260"):
        prompt_tokenizer.encode(["Valid", "<|start|>"])


PRINT_PARTS = "{% for part in message.content %}{{ part.text }}{% endfor %}"
REFUSE_STRING = "{% if message.content is string %}{{ raise_exception('content must be a list') }}{% endif %}"


@pytest.mark.parametrize(
    "content_source",
    [
        PRINT_PARTS,
        REFUSE_STRING + PRINT_PARTS,
        "{% if message.role == 'system' %}{{ message.content + '' }}{% else %}" + PRINT_PARTS + "{% endif %}",
    ],
)
@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": "a"}],  # occurs in "assistant" by chance
        [{"role": "system", "content": "Be brief."}, USER, REPLY, {"role": "user", "content": "<|end|>?"}],
        [USER | {"content": PARTS}, REPLY | {"content": PARTS}, USER],
    ],
)
def test_template_that_needs_parts_gets_strings_as_text_parts(prompt_tokenizer, content_source, messages):
    parts_tokenizer = create_prompt_tokenizer(TEMPLATE.replace("{{ message.content }}", content_source))
    assert encode_row(parts_tokenizer, {"messages": messages}) == encode_row(prompt_tokenizer, {"messages": messages})
