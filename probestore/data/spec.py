"""The base class of recipe tables and read options: frozen, with one-line validation errors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from probestore.data.columns import format_suggestion
from probestore.errors import InvalidInputError


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r} ({format_suggestion(str(key), cls.model_fields)})")
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str, directory: Path | None = None) -> Self:
        """Validate `values`. `origin` starts an error's message. Paths in it are relative to `directory`."""
        try:
            return cls.model_validate(values, context=directory)
        except ValidationError as error:
            first_error = error.errors()[0]
            key_path = ".".join(map(str, first_error["loc"]))
            message = first_error["msg"].removeprefix("Value error, ")
            if first_error["type"] not in ("value_error", "missing"):
                message = f"{message[0].lower()}{message[1:]}, not {repr(first_error['input'])[:60]}"
            raise InvalidInputError(": ".join(filter(None, [origin, key_path, message]))) from None
