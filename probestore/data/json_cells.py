"""The JSON text of one cell. Python values that JSON lacks are written as {TYPE_KEY: type name, "value": ...}."""

import base64
import datetime
import decimal
import json
from collections.abc import Callable
from typing import Any

TYPE_KEY = "$probestore.type"

# Type name: (type, encoder, decoder). `datetime` precedes its base class `date`.
_CODECS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda value: [value.days, value.seconds, value.microseconds],
        lambda fields: datetime.timedelta(*fields),
    ),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
}
TAGGED_TYPES = tuple(value_type for value_type, _, _ in _CODECS.values())


def encode_json(value: object) -> str:
    """Valid UTF-8, even where `value` holds a lone surrogate: that is written as its JSON escape."""
    return _ENCODER.encode(_add_tags(value)).encode(errors="backslashreplace").decode()


def decode_json(text: str) -> Any:
    return json.loads(text, object_hook=_remove_tag) if TYPE_KEY in text else json.loads(text)


def decode_json_text(value: object) -> Any:
    """CSV holds nested values as JSON text. Text that is not JSON is returned unchanged, and blank text is None."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError, RecursionError:
        return value


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def _add_tags(value: Any) -> Any:
    if type(value) is str:
        return value
    if isinstance(value, list):
        return [_add_tags(item) for item in value]
    if isinstance(value, dict):
        if TYPE_KEY not in value and all(isinstance(key, str) for key in value):
            return {key: _add_tags(item) for key, item in value.items()}
        return {TYPE_KEY: "dict", "value": [[_add_tags(key), _add_tags(item)] for key, item in value.items()]}
    if isinstance(value, TAGGED_TYPES):
        name = next(name for name, (value_type, _, _) in _CODECS.items() if isinstance(value, value_type))
        return {TYPE_KEY: name, "value": _CODECS[name][1](value)}
    return value


def _remove_tag(fields: dict[str, Any]) -> Any:
    if TYPE_KEY not in fields:
        return fields
    if fields[TYPE_KEY] == "dict":
        return {tuple(key) if isinstance(key, list) else key: item for key, item in fields["value"]}
    return _CODECS[fields[TYPE_KEY]][2](fields["value"])
