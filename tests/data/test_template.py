import pickle

import pyarrow as pa
import pytest

from probestore import ProbestoreError
from probestore.data import Template
from probestore.data.prompts import find_common_prefix

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say: {{ text }}!"}]


def test_row_is_never_template_source_nor_escaped():
    text = "{{ 7 * 7 }} {% raw %} {text} <b>&\r\n"
    assert Template("[{{ text }}]\n").render([{"text": text}]) == [f"[{text}]\n"]


def test_tables_and_dicts_render_equally():
    rows = [{"Review Text": str(number), "n": 0} for number in range(9000)]
    template = pickle.loads(pickle.dumps(Template("{{ review_text }}/{{ n }}")))
    assert template.columns == ("n", "review_text")
    assert template.render(pa.Table.from_pylist(rows)) == template.render(rows) == [f"{n}/0" for n in range(9000)]


def test_chat_template_renders_messages():
    template = Template(CHAT)
    assert template.render([{"text": "hi"}]) == [[CHAT[0], {"role": "user", "content": "Say: hi!"}]]
    assert template.static_prefix == [CHAT[0], {"role": "user", "content": "Say: "}]


def test_messages_template_uses_row_chat():
    template = Template("{{ messages }}", preamble=CHAT[:1])
    assert template.render([{"messages": CHAT[1:]}]) == [CHAT]
    assert template.static_prefix == CHAT[:1]


@pytest.mark.parametrize(
    ("source", "static_prefix"),
    [
        ("{{ text }} b", ""),
        ("a  {{- text }}", "a"),
        ("{% for c in classes %}{{ c }},{% endfor %} {{ text }}", "x,y, "),
        ("{% set first = classes[0] %}{{ first }}:{{ text }}", "x:"),
        ("a{% if text is defined %}b{% endif %}", "a"),
        ("a{% set loud = text | upper %}b{{ loud }}", "a"),
    ],
)
def test_prompts_start_with_static_prefix(source, static_prefix):
    template = Template(source, {"classes": ["x", "y"]}, preamble="{{ pre }}")
    assert template.static_prefix == "{{ pre }}" + static_prefix
    assert template.render([{"text": "t"}])[0].startswith(template.static_prefix)


@pytest.mark.parametrize(
    ("source", "row", "message"),
    [
        ("{{ question }}", {"questoin": "a", "id": 1}, r"no column 'question' \(the nearest is 'questoin'\)"),
        ("{{ text }}", {"text": None}, "row 5 .* nothing in 'text'"),
        ("{{ text }}", {"text": " "}, "row 5 .* nothing in 'text'"),
        ("{{ text }}", {"text": float("nan")}, "row 5 .* nothing in 'text'"),
        ("{{ meta.title }}", {"meta": {"title": None}}, "row 5 .* is empty"),
        ("{{ text }}", {"text": ["a"]}, "prints a list"),
        ("{{ text.__class__ }}", {"text": "a"}, "unsafe"),
        ("{{ text / 2 }}", {"text": "a"}, "fails on row 5"),
        ("a\n{{ text }", {"text": "a"}, "line 2 of the template"),
        ("{{ text | random }}", {"text": "a"}, "No filter named 'random'"),
        ("Review: {text}", {"text": "a"}, "uses no column"),
        ([{"role": "user"}], {"text": "a"}, "role and content"),
    ],
)
def test_invalid_input_is_rejected(source, row, message):
    with pytest.raises(ProbestoreError, match=message):
        Template(source).render([row], first_row=5)


@pytest.mark.parametrize(
    ("texts", "common_prefix"),
    [([], ""), (["one"], "one"), (["ab", ""], ""), (["abc", "ab", "abd"], "ab"), (["é1x", "é2x", "é1y"], "é")],
)
def test_find_common_prefix(texts, common_prefix):
    assert find_common_prefix(texts) == common_prefix


@pytest.mark.parametrize("role", ["assistant", "Assistant", " assistant "])
def test_logged_reply_is_dropped_in_any_spelling_of_its_role(role):
    request = [{"role": "user", "content": "Tide?"}]
    rows = [{"messages": [*request, {"role": role, "content": "High"}]}]
    assert Template("{{ messages }}", drop_reply=True).render(rows) == [request]
