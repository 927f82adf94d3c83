"""`kind = "json"`: whether the answer is a JSON value that `json_schema` accepts."""

import json
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import pyarrow as pa
from pydantic import Field, ValidationInfo, field_validator

from probestore.errors import InvalidInputError
from probestore.recipes.behaviors.output_format import FormatBehavior


class JsonBehavior(FormatBehavior):
    kind: Literal["json"]
    json_schema: dict[str, Any] = Field(default_factory=dict)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_schema_file(cls, schema: object, info: ValidationInfo) -> object:
        """In a recipe file, a string is a path from the file's directory. A guard then stores the contents."""
        if not isinstance(schema, str) or not info.context:
            return schema
        try:
            return json.loads((info.context / schema).read_text("utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(f"{schema[:100]!r} is not a readable JSON file: {error}") from None

    def validate_inputs(self, rows: pa.Table) -> None:
        import jsonschema

        try:
            self._get_validator_class().check_schema(self.json_schema)
        except jsonschema.SchemaError as error:
            message = f"json_schema is not a JSON Schema: at {error.json_path}, {error.message}"
            raise InvalidInputError(message) from None

    def create_format_check(self) -> Callable[[str], bool]:
        import referencing.exceptions

        # The empty registry prevents a "$ref" from being fetched over the network.
        validator = self._get_validator_class()(self.json_schema, registry=referencing.Registry())

        def is_valid(answer: str) -> bool:
            try:
                return bool(validator.is_valid(json.loads(answer, parse_constant=_reject_constant)))
            except ValueError, RecursionError:
                return False
            except referencing.exceptions.Unresolvable as error:
                raise InvalidInputError(f"json_schema refers to {error.ref!r}, which is not inside it") from None

        return is_valid

    def _get_validator_class(self) -> Any:
        import jsonschema  # slow to import, and most recipes do not need it

        return jsonschema.validators.validator_for(self.json_schema, default=jsonschema.Draft202012Validator)


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
