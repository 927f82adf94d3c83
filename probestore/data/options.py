"""The options of `--read KEY=VALUE`."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from probestore.data.spec import Spec

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "txt"]


class ReadOptions(Spec):
    format: Format | None = None
    encoding: str = "utf-8"
    skip: Annotated[int, Field(ge=0)] | None = None
    names: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    quotes: bool | None = None

    @field_validator("names", mode="before")
    @classmethod
    def _split_names(cls, names: object) -> object:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @field_validator("delimiter", mode="before")
    @classmethod
    def _parse_tab(cls, delimiter: object) -> object:
        return "\t" if delimiter in ("tab", r"\t") else delimiter

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding") from None
        return encoding
