"""Every file name and key of store formats 1 and 2, and the values that they decode to. See `docs/format.md`.

Keys are literals here and nowhere else, so renaming an attribute never changes a file. Their order is part of the
format too: a manifest's checksum covers its attributes as they are written.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from probestore.layers import RESIDUAL, Layer
from probestore.models.description import ModelDescription
from probestore.prompt_types import RENDERING_VERSION

type Json = dict[str, Any]
type ManifestKind = Literal["batch", "columns", "part"]

FORMAT_NAME = "probestore"
FORMAT_VERSION = 2
METADATA_KEY = "zarr.json"
CHECKSUM_KEY = "checksum"
ITEM_BYTES = {"int8": 1, "bfloat16": 2, "float16": 2, "float32": 4}

ROW_GROUP_KIND: ManifestKind = "batch"
COLUMN_UPDATE_KIND: ManifestKind = "columns"
PART_KIND: ManifestKind = "part"
CATALOG_INDEX_NAME = "catalog"

PLAN_ARRAY = "plan"
INPUTS_ARRAY = "inputs"
WINDOWS_ARRAY = "windows"
LAST_TOKEN_ARRAY = "last"
ACTIVATIONS_ARRAY = "activations"
DECODE_STEP_ARRAY = "generated"
TOKEN_SCALES_ARRAY = "token_scales"
CHANNEL_STATISTICS_ARRAY = "channel_statistics"
INDEX_ARRAY = "index"
TEXT_ARRAY = "text"
ANNOTATIONS_ARRAY = "annotations"
PART_COLUMN, POSITION_COLUMN, PROMPT_HASH_COLUMN = range(3)  # of PLAN_ARRAY
DOCUMENT_COLUMN, WINDOW_START_COLUMN, DOCUMENT_HASH_COLUMN = range(3)  # of WINDOWS_ARRAY
BFLOAT16_ATTRIBUTES = {"dtype": "bfloat16"}  # of a uint16 array that holds bfloat16 bits


def format_array_name(kind: str, hook_point: str) -> str:
    """The name of a hook point's LAST_TOKEN_ARRAY, ACTIVATIONS_ARRAY or DECODE_STEP_ARRAY. A module path is hashed."""
    if hook_point == RESIDUAL:
        return kind
    if "*" in hook_point:
        return f"module_{hashlib.sha256(hook_point.encode()).hexdigest()[:16]}-{kind}"
    return f"{hook_point}-{kind}"


def format_statistics_name(activations_name: str, kind: str) -> str:
    """The name of the TOKEN_SCALES_ARRAY or CHANNEL_STATISTICS_ARRAY of an int8 array."""
    return activations_name.removesuffix(ACTIVATIONS_ARRAY) + kind


def format_manifest_name(kind: ManifestKind, number: int) -> str:
    return f"{kind}-{number:06d}"


@dataclass(frozen=True)
class SamplingSettings:
    """How completions are sampled. A row's random stream depends on `seed` and on its index in the store."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def to_json(self) -> Json:
        # The conversions give 1 and 1.0 the same fingerprint.
        return {
            "temperature": float(self.temperature),
            "top_k": int(self.top_k),
            "top_p": float(self.top_p),
            "min_p": float(self.min_p),
            "repetition_penalty": float(self.repetition_penalty),
            "seed": int(self.seed),
        }

    @staticmethod
    def from_json(document: Json) -> SamplingSettings:
        return SamplingSettings(
            temperature=document["temperature"],
            top_k=document["top_k"],
            top_p=document["top_p"],
            min_p=document["min_p"],
            repetition_penalty=document["repetition_penalty"],
            seed=document["seed"],
        )


@dataclass(frozen=True)
class HarvestSettings:
    """Everything that determines a store's contents, apart from its rows. `sampling` is None for greedy decoding.

    `hook_point_widths` has an entry for each of `hook_points`, or none if the residual stream is stored alone.
    With `stores_completions`, every generated token follows its row's prompt, and `decode_steps` is empty.
    Only a copy has `rounded_from` or `is_renumbered`, so no harvest and no guard accepts a store that has either.
    """

    weights_hash: str
    tokenizer_hash: str
    layers: tuple[Layer, ...]
    tokens: str
    compute_dtype: str
    store_dtype: str
    max_new_tokens: int
    stop: str | None
    hook_points: tuple[str, ...] = (RESIDUAL,)
    decode_steps: tuple[int, ...] = ()
    sampling: SamplingSettings | None = None
    hook_point_widths: tuple[int, ...] = ()
    stores_completions: bool = False
    window: int | None = None
    rounded_from: tuple[str, ...] = ()  # dtypes whose rounding the states have, besides that of `store_dtype`
    is_renumbered: bool = False  # samples or windows are not at the row indices at which they were harvested

    def to_json(self) -> Json:
        document = {
            "weights": self.weights_hash,
            "tokenizer": self.tokenizer_hash,
            "layers": list(self.layers),
            "tokens": self.tokens,
            "compute_dtype": self.compute_dtype,
            "store_dtype": self.store_dtype,
            "max_new_tokens": self.max_new_tokens,
            "stop": self.stop,
            "tap": ",".join(self.hook_points),
            "generated_positions": "all" if self.stores_completions else list(self.decode_steps),
        } | ({"widths": list(self.hook_point_widths)} if self.hook_point_widths else {})
        document |= {"window": self.window} if self.window else {}
        document |= {"rounded_from": list(self.rounded_from)} if self.rounded_from else {}
        document |= {"renumbered": True} if self.is_renumbered else {}
        return document if self.sampling is None else document | {"sampling": self.sampling.to_json()}

    @staticmethod
    def from_json(document: Json) -> HarvestSettings:
        stores_completions = document["generated_positions"] == "all"
        return HarvestSettings(
            weights_hash=document["weights"],
            tokenizer_hash=document["tokenizer"],
            layers=tuple(document["layers"]),
            tokens=document["tokens"],
            compute_dtype=document["compute_dtype"],
            store_dtype=document["store_dtype"],
            max_new_tokens=document["max_new_tokens"],
            stop=document["stop"],
            hook_points=tuple(document["tap"].split(",")),
            hook_point_widths=tuple(document.get("widths", ())),
            decode_steps=() if stores_completions else tuple(document["generated_positions"]),
            stores_completions=stores_completions,
            window=document.get("window"),
            rounded_from=tuple(document.get("rounded_from", ())),
            is_renumbered=document.get("renumbered", False),
            sampling=SamplingSettings.from_json(document["sampling"]) if "sampling" in document else None,
        )

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.to_json(), sort_keys=True).encode()).hexdigest()

    @property
    def is_quantized(self) -> bool:
        return self.store_dtype == "int8"

    @property
    def float_dtype(self) -> str:
        """The dtype that readers return, in which last tokens and `decode_steps` are stored."""
        return "bfloat16" if self.is_quantized else self.store_dtype

    def get_widths(self, hidden_size: int) -> dict[str, int]:
        """The width of each hook point."""
        return dict(zip(self.hook_points, self.hook_point_widths or (hidden_size,), strict=True))

    def find_differences(self, stored: HarvestSettings, labels: tuple[str, str] = ("then", "now")) -> list[str]:
        """Describe each setting that differs from `stored`, by its key in the format."""
        current_values, stored_values = self.to_json(), stored.to_json()
        if self.sampling and stored.sampling:
            current_values |= current_values.pop("sampling")
            stored_values |= stored_values.pop("sampling")
        for values in (current_values, stored_values):
            values["hook_points"] = values.pop("tap")
            values.setdefault("window", None)
            values.pop("widths", None)  # They follow from the model, the hook points and the layers.
            values.pop("rounded_from", None)
            values.pop("renumbered", None)
        differences = []
        if dtypes := sorted({*self.rounded_from} ^ {*stored.rounded_from}):
            differences.append(f"a copy's states were rounded to {' and '.join(dtypes)} before")
        if self.is_renumbered != stored.is_renumbered:
            differences.append("a copy has renumbered its samples or windows")
        for key in stored_values | current_values:
            pair = [values.get(key, "greedy") for values in (stored_values, current_values)]
            stored_value, current_value = (tuple(value) if isinstance(value, list) else value for value in pair)
            if current_value == stored_value:
                continue
            is_hash = key in ("weights", "tokenizer")
            differences.append(
                f"the model's {key}"
                if is_hash
                else f"{key} ({stored_value!r} {labels[0]}, {current_value!r} {labels[1]})"
            )
        return differences


@dataclass(frozen=True)
class StoreMetadata:
    """The root's attributes. `id` is random, and distinguishes two stores at the same path."""

    id: str
    settings: HarvestSettings
    model: ModelDescription
    prefix_ids: tuple[int, ...]
    rendering_version: int = RENDERING_VERSION
    copy_hash: str | None = None  # of the stores and rows that this store is a copy of

    def to_json(self) -> Json:
        is_format_1 = self.rendering_version == 1 and not self.copy_hash  # which has neither key
        document = {
            "format": FORMAT_NAME,
            "version": 1 if is_format_1 else FORMAT_VERSION,
            "fingerprint": self.settings.fingerprint,
            "id": self.id,
            "settings": self.settings.to_json(),
            "model": {
                "name": self.model.name,
                "revision": self.model.revision,
                "n_layers": self.model.layer_count,
                "width": self.model.hidden_size,
            },
            "prefix": list(self.prefix_ids),
        } | ({"copy": self.copy_hash} if self.copy_hash else {})
        return document if is_format_1 else document | {"rendering_version": self.rendering_version}

    @staticmethod
    def from_json(document: Json) -> StoreMetadata:
        settings, model = HarvestSettings.from_json(document["settings"]), document["model"]
        return StoreMetadata(
            id=document["id"],
            settings=settings,
            model=ModelDescription(
                name=model["name"],
                revision=model["revision"],
                weights_hash=settings.weights_hash,
                tokenizer_hash=settings.tokenizer_hash,
                layer_count=model["n_layers"],
                hidden_size=model["width"],
            ),
            prefix_ids=tuple(document["prefix"]),
            rendering_version=1 if document["version"] == 1 else document["rendering_version"],
            copy_hash=document.get("copy"),
        )


def get_format_and_version(unverified_attributes: Json) -> tuple[Any, Any]:
    return unverified_attributes.get("format"), unverified_attributes.get("version")


class Shard(NamedTuple):
    key: str
    byte_count: int


@dataclass(frozen=True)
class ArrayMetadata:
    """A manifest's entry for one array. `shard_bytes` is the size of all of its shards.

    An array whose layers are split evenly over several shards has the size of each in `split_bytes`.
    """

    path: str
    dtype: str
    shape: list[int]
    rows_per_chunk: int
    is_compressed: bool
    shard_bytes: int
    metadata_crc32c: int
    split_bytes: tuple[int, ...] = ()

    @property
    def metadata_key(self) -> str:
        return f"{self.path}/{METADATA_KEY}"

    @property
    def shards(self) -> list[Shard]:
        sizes = self.split_bytes or (self.shard_bytes,)
        return [Shard(format_shard_key(self.path, len(self.shape), index), size) for index, size in enumerate(sizes)]

    def to_json(self) -> Json:
        return {
            "path": self.path,
            "dtype": self.dtype,
            "shape": self.shape,
            "chunk_rows": self.rows_per_chunk,
            "compressed": self.is_compressed,
            "bytes": self.shard_bytes,
            "metadata_crc32c": self.metadata_crc32c,
        } | ({"shards": list(self.split_bytes)} if self.split_bytes else {})

    @staticmethod
    def from_json(document: Json) -> ArrayMetadata:
        return ArrayMetadata(
            path=document["path"],
            dtype=document["dtype"],
            shape=document["shape"],
            rows_per_chunk=document["chunk_rows"],
            is_compressed=document["compressed"],
            shard_bytes=document["bytes"],
            metadata_crc32c=document["metadata_crc32c"],
            split_bytes=tuple(document.get("shards", ())),
        )


def format_shard_key(array_path: str, dimension_count: int, shard_index: int) -> str:
    return f"{array_path}/c.{shard_index}" + ".0" * (dimension_count - 1)


def list_dimension_names(array_path: str, dimension_count: int) -> list[str]:
    """Arrays of one manifest share a dimension's name only where it has the same meaning and size."""
    *hook_point, kind = array_path.rpartition("/")[2].split("-")[1:] or [array_path]
    channel = "_".join([*hook_point, "channel"])
    names = {
        PLAN_ARRAY: ["row", "plan_column"],
        LAST_TOKEN_ARRAY: ["layer", "row", channel],
        ACTIVATIONS_ARRAY: ["layer", "token", channel],
        DECODE_STEP_ARRAY: ["layer_and_position", "row", channel],
        TOKEN_SCALES_ARRAY: ["layer", "token", "scale"],
        CHANNEL_STATISTICS_ARRAY: ["layer", "statistic", channel],
    }.get(kind, [])
    return names if len(names) == dimension_count else [f"{kind}_{axis}" for axis in range(dimension_count)]


def encode_manifest(attributes: Mapping[str, Any], attempt_id: str, arrays: Mapping[str, ArrayMetadata]) -> Json:
    return {**attributes, "attempt": attempt_id, "arrays": {name: array.to_json() for name, array in arrays.items()}}


def decode_manifest(document: Json) -> tuple[str, dict[str, ArrayMetadata]]:
    """Return the attempt id and the arrays, which every kind of manifest has."""
    return document["attempt"], {name: ArrayMetadata.from_json(entry) for name, entry in document["arrays"].items()}


@dataclass(frozen=True)
class PartSpec:
    """A row group's entry for one part. `hash` covers the fingerprint, and its rows' indices and prompts."""

    number: int
    row_count: int
    estimated_token_count: int
    hash: str

    @property
    def name(self) -> str:
        return format_manifest_name(PART_KIND, self.number)


@dataclass(frozen=True)
class RowGroupAttributes:
    """`source_index` is the row group that began the same input file. `metadata_copy` is the root's attributes.

    `input_row_count` is `row_count`, or with windows the number of documents. With `has_more_rows`, the input went on.
    """

    first_row: int
    row_count: int
    source_index: int
    column_names: list[str]
    parts: list[PartSpec]
    metadata_copy: Json
    input_row_count: int
    content_hash: str | None = None
    has_more_rows: bool = False

    def to_json(self) -> Json:
        return {
            "first_row": self.first_row,
            "rows": self.row_count,
            "source": self.source_index,
            "columns": self.column_names,
            "parts": [
                {"number": part.number, "rows": part.row_count, "tokens": part.estimated_token_count, "hash": part.hash}
                for part in self.parts
            ],
            "header": self.metadata_copy,
            "input_rows": self.input_row_count,
            "content_hash": self.content_hash,
            "more_rows": self.has_more_rows,
        }

    @staticmethod
    def from_json(document: Json) -> RowGroupAttributes:
        return RowGroupAttributes(
            first_row=document["first_row"],
            row_count=document["rows"],
            source_index=document["source"],
            column_names=document["columns"],
            parts=[PartSpec(part["number"], part["rows"], part["tokens"], part["hash"]) for part in document["parts"]],
            metadata_copy=document["header"],
            input_row_count=document["input_rows" if "input_rows" in document else "rows"],
            content_hash=document.get("content_hash"),
            has_more_rows=document.get("more_rows", False),
        )


@dataclass(frozen=True)
class ColumnUpdateAttributes:
    """`ends_source` overrides the row group's `has_more_rows`."""

    row_group_attempt_id: str
    column_names: list[str]
    ends_source: bool = False

    def to_json(self) -> Json:
        return {
            "batch_attempt": self.row_group_attempt_id,
            "columns": self.column_names,
            "ends_source": self.ends_source,
        }

    @staticmethod
    def from_json(document: Json) -> ColumnUpdateAttributes:
        return ColumnUpdateAttributes(
            document["batch_attempt"], document["columns"], document.get("ends_source", False)
        )


@dataclass(frozen=True)
class PartAttributes:
    """`completion_lengths` is None unless the part has DECODE_STEP_ARRAY."""

    hash: str
    row_count: int
    distinct_token_count: int
    prompt_token_count: int
    completion_lengths: list[int] | None
    is_bidirectional: bool = False

    def to_json(self) -> Json:
        document = {
            "hash": self.hash,
            "rows": self.row_count,
            "tokens": self.distinct_token_count,
            "prompt_tokens": self.prompt_token_count,
        } | ({"bidirectional": True} if self.is_bidirectional else {})
        if self.completion_lengths is None:
            return document
        return document | {"completion_tokens": self.completion_lengths}

    @staticmethod
    def from_json(document: Json) -> PartAttributes:
        return PartAttributes(
            hash=document["hash"],
            row_count=document["rows"],
            distinct_token_count=document["tokens"],
            prompt_token_count=document["prompt_tokens"],
            completion_lengths=document.get("completion_tokens"),
            is_bidirectional=document.get("bidirectional", False),
        )


@dataclass(frozen=True)
class PartText:
    """TEXT_ARRAY: an entry for each row, and the text of each token id. Without generation, only `prompts` has any."""

    prompts: Sequence[str]
    vocabulary: Mapping[int, str]
    completions: Sequence[str] = ()
    completion_ids: Sequence[Sequence[int]] = ()
    mean_logprobs: Sequence[float] = ()
    stop_reasons: Sequence[str] = ()
    is_bidirectional: bool = False  # kept here too, so that a repair can rebuild the part's manifest

    def to_json(self) -> Json:
        rows = {
            "prompt": self.prompts,
            "completion": self.completions,
            "completion_ids": self.completion_ids,
            "mean_logprob": self.mean_logprobs,
            "stop_reason": self.stop_reasons,
        }
        document: Json = {
            "rows": {key: values for key, values in rows.items() if values},
            "vocabulary": self.vocabulary,
        }
        return document | ({"bidirectional": True} if self.is_bidirectional else {})

    @staticmethod
    def from_json(document: Json) -> PartText:
        rows = document["rows"]
        return PartText(
            prompts=rows["prompt"],
            vocabulary={int(token_id): text for token_id, text in document["vocabulary"].items()},
            completions=rows.get("completion", ()),
            completion_ids=rows.get("completion_ids", ()),
            mean_logprobs=rows.get("mean_logprob", ()),
            stop_reasons=rows.get("stop_reason", ()),
            is_bidirectional=document.get("bidirectional", False),
        )


@dataclass(frozen=True)
class StoreTotals:
    """Sums over committed manifests. The first four count parts only."""

    part_count: int = 0
    row_count: int = 0
    prompt_token_count: int = 0
    distinct_token_count: int = 0
    shard_bytes: int = 0
    file_count: int = 0


@dataclass(frozen=True)
class CatalogIndex:
    """What opening a store needs from its manifests. An offset tuple has each row group's start, then the end."""

    store_id: str
    row_group_attempt_ids: tuple[str, ...] = ()
    row_offsets: tuple[int, ...] = (0,)
    part_offsets: tuple[int, ...] = (0,)
    column_update_names: tuple[str, ...] = ()
    next_column_update_number: int = 0
    column_names: tuple[str, ...] = ()
    totals: StoreTotals = StoreTotals()

    def to_json(self) -> Json:
        return {
            "id": self.store_id,
            "batch_attempts": self.row_group_attempt_ids,
            "row_offsets": self.row_offsets,
            "part_offsets": self.part_offsets,
            "column_records": self.column_update_names,
            "next_column_record": self.next_column_update_number,
            "columns": self.column_names,
            "prompt_tokens": self.totals.prompt_token_count,
            "tokens": self.totals.distinct_token_count,
            "bytes": self.totals.shard_bytes,
            "files": self.totals.file_count,
        }

    @staticmethod
    def from_json(document: Json) -> CatalogIndex:
        """Only a finished store has an index, so every planned part is committed."""
        return CatalogIndex(
            store_id=document["id"],
            row_group_attempt_ids=tuple(document["batch_attempts"]),
            row_offsets=tuple(document["row_offsets"]),
            part_offsets=tuple(document["part_offsets"]),
            column_update_names=tuple(document["column_records"]),
            next_column_update_number=document["next_column_record"],
            column_names=tuple(document["columns"]),
            totals=StoreTotals(
                part_count=document["part_offsets"][-1],
                row_count=document["row_offsets"][-1],
                prompt_token_count=document["prompt_tokens"],
                distinct_token_count=document["tokens"],
                shard_bytes=document["bytes"],
                file_count=document["files"],
            ),
        )


@dataclass(frozen=True)
class Lease:
    """Both times are Unix times."""

    host_id: str
    process_id: int
    process_start_time: float | None
    expiry_time: float

    def to_json(self) -> Json:
        return {
            "host": self.host_id,
            "pid": self.process_id,
            "process_start": self.process_start_time,
            "expires": self.expiry_time,
        }

    @staticmethod
    def from_json(document: Json) -> Lease:
        return Lease(document["host"], document["pid"], document.get("process_start"), document["expires"])
