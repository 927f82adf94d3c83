"""`kind = "python"`: the label is what `function(completion, row)` returns. Loading a guard never imports it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Annotated, Any, Literal

import pyarrow as pa
from pydantic import Field, ValidationInfo, field_validator

from probestore.data.cells import iterate_records
from probestore.errors import InvalidInputError
from probestore.recipes.behaviors.base import LabelingInputs
from probestore.recipes.behaviors.classifier import ClassifierBehavior


class PythonBehavior(ClassifierBehavior):
    kind: Literal["python"]
    function: Annotated[str, Field(pattern=r"^.+:\w+$")]  # "file.py:name" or "package.module:name"

    @field_validator("function")
    @classmethod
    def _resolve_path(cls, function: str, info: ValidationInfo) -> str:
        """In a recipe file, the path is relative to the file's directory, which is the validation context."""
        is_file = function.rpartition(":")[0].endswith(".py")
        return str(info.context / function) if is_file and info.context else function

    def get_code_reference(self) -> str:
        return self.function

    def validate_inputs(self, rows: pa.Table) -> None:
        self._import_function()

    def extract_labels(self, inputs: LabelingInputs) -> Sequence[object]:
        answers, function, labels = inputs.read_answers(), self._import_function(), []
        for row_index, (answer, record) in enumerate(zip(answers, iterate_records(inputs.rows), strict=True)):
            try:
                labels.append(None if answer is None else function(answer, record))
            except Exception as error:
                message = f"{self.function} fails on row {row_index} (counting from 0): {_format_error(error)}"
                raise InvalidInputError(message) from error
        return labels

    def _import_function(self) -> Callable[[str, dict[str, Any]], object]:
        module_name, _, name = self.function.rpartition(":")
        try:
            module = _import_file(module_name) if module_name.endswith(".py") else importlib.import_module(module_name)
        except Exception as error:
            raise InvalidInputError(f"cannot import {module_name}: {_format_error(error)}") from error
        if not callable(vars(module).get(name)):
            raise InvalidInputError(f"{module_name} has no function {name!r}")
        return vars(module)[name]


def _import_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("probestore_user_behavior", path)
    assert spec is not None and spec.loader is not None
    # Dataclasses look up their module in `sys.modules`.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
