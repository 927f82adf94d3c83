"""Guard formats 1 and 2: every key of guard.json and probe.safetensors. docs/guard.md specifies them.

No key is derived from an attribute name. The recipe's own keys are those of its schema. Format 2 adds the recipe's
rendering keys and their checksum, and three optional keys: `splits.covers_requests`, `model.state_hashes` and
`model.split_special_tokens`. A guard that needs none of them is written as format 1.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from probestore.calibration.certificate import Certificate
from probestore.errors import CorruptStoreError, InvalidInputError
from probestore.guard.contents import DataProvenance, GuardContents
from probestore.guard.exit_head import ExitHead
from probestore.guard.fingerprint import ModelFingerprint
from probestore.probes.linear import LinearProbe
from probestore.recipes.schema import Recipe

FORMAT = "probestore-guard"
VERSION = 2
METADATA_FILE, TENSORS_FILE = "guard.json", "probe.safetensors"
STAGING_FILE_PATTERN = "probe.staged-{}.safetensors"
_RENDERING_KEYS = ("chat_template_kwargs", "continue_final_message", "rendering_version")
_CERTIFICATE_KEYS = ("threshold", "metric", "rule", "target", "confidence", "rows", "counted", "errors", "more_rows")

JsonObject = dict[str, Any]
Tensors = dict[str, NDArray[Any]]


def encode_guard(guard: GuardContents) -> tuple[bytes, bytes]:
    """The contents of METADATA_FILE and TENSORS_FILE."""
    tensors: Tensors = {
        "prefix": guard.model.prefix,
        "canary_states": guard.model.reference_states,
        "fitted": guard.provenance.fitted_hashes,
        "calibrated": guard.provenance.calibrated_hashes,
    }
    for head in guard.exit_heads:
        tensors |= {f"weights.{head.decode_step}": head.probe.weights, f"bias.{head.decode_step}": head.probe.bias}
    tensor_bytes = safetensors.numpy.save(tensors, metadata={"format": FORMAT})
    optional_model_keys = {
        "state_hashes": guard.model.state_hashes,
        "split_special_tokens": guard.model.split_special_tokens,
    }
    model_extensions = {key: value for key, value in optional_model_keys.items() if value is not None}
    split_extensions = {"covers_requests": True} if guard.provenance.covers_requests else {}
    recipe, certificate = guard.recipe, guard.certificate.to_dict()
    needs_version_2 = (
        recipe.rendering_version > 1 or recipe.chat_template_kwargs or model_extensions or split_extensions
    )
    metadata = {
        "format": FORMAT,
        "version": VERSION if needs_version_2 else 1,
        "certificate": {key: certificate[key] for key in _CERTIFICATE_KEYS},
        "protocol": guard.protocol,
        "model": _encode_model(guard.model) | model_extensions,
        "tap": "residual",
        "looks": [_encode_exit_head(head) for head in guard.exit_heads],
        "recipe": recipe.model_dump(mode="json", exclude=set() if needs_version_2 else {*_RENDERING_KEYS}),
        "label_state": guard.label_state,
        "truncate": guard.truncate,
        "splits": {"seed": guard.provenance.seed, "group_column": guard.provenance.group_column} | split_extensions,
    }
    metadata["seals"] = _compute_section_checksums(metadata, tensor_bytes)
    return json.dumps(metadata, indent=1, allow_nan=False).encode(), tensor_bytes


def decode_guard[Guard: GuardContents](
    guard_type: type[Guard], metadata_bytes: bytes, tensor_bytes: bytes, directory: Path
) -> Guard:
    """Errors name `directory`. Malformed metadata raises ValueError, KeyError, TypeError or AttributeError."""
    metadata = json.loads(metadata_bytes)
    if metadata["version"] > VERSION:
        raise InvalidInputError(
            f"{directory} has guard format {metadata['version']}, and this probestore reads up to {VERSION}: "
            "upgrade probestore"
        )
    checksums = _compute_section_checksums(metadata, tensor_bytes)
    if changed_sections := [name for name, checksum in checksums.items() if metadata["seals"][name] != checksum]:
        raise CorruptStoreError(
            f"{directory} has changed since it was calibrated, in its {' and '.join(changed_sections)}"
        )
    tensors, splits = safetensors.numpy.load(tensor_bytes), metadata["splits"]
    if metadata["version"] == 1:
        metadata["recipe"] |= {"rendering_version": 1, "continue_final_message": True}
    return guard_type(
        recipe=Recipe.parse(metadata["recipe"], str(directory / METADATA_FILE)),
        label_state=metadata["label_state"],
        truncate=metadata["truncate"],
        model=_decode_model(metadata["model"], tensors),
        exit_heads=tuple(_decode_exit_head(entry, tensors) for entry in metadata["looks"]),
        certificate=Certificate.from_dict({key: metadata["certificate"][key] for key in _CERTIFICATE_KEYS}),
        protocol=metadata["protocol"],
        provenance=DataProvenance(
            seed=splits["seed"],
            group_column=splits["group_column"],
            fitted_hashes=tensors["fitted"],
            calibrated_hashes=tensors["calibrated"],
            covers_requests=splits.get("covers_requests", False),
        ),
    )


def get_staging_name(metadata_bytes: bytes) -> str:
    """The name of the tensors' file until the guard with this metadata is completely saved."""
    return STAGING_FILE_PATTERN.format(_hash_json(json.loads(metadata_bytes).get("seals"))[:16])


def _encode_model(model: ModelFingerprint) -> JsonObject:
    return {
        "name": model.name,
        "revision": model.revision,
        "weights": model.weights_hash,
        "parameters": model.parameter_checksum,
        "tokenizer": model.tokenizer_hash,
        "eos_ids": model.eos_ids,
        "compute_dtype": model.compute_dtype,
        "canaries": model.reference_prompts,
    }


def _decode_model(entry: JsonObject, tensors: Tensors) -> ModelFingerprint:
    return ModelFingerprint(
        name=entry["name"],
        revision=entry["revision"],
        weights_hash=entry["weights"],
        parameter_checksum=entry["parameters"],
        tokenizer_hash=entry["tokenizer"],
        eos_ids=entry["eos_ids"],
        compute_dtype=entry["compute_dtype"],
        reference_prompts=entry["canaries"],
        prefix=tensors["prefix"],
        reference_states=tensors["canary_states"],
        state_hashes=entry.get("state_hashes"),
        split_special_tokens=entry.get("split_special_tokens"),
    )


def _encode_exit_head(head: ExitHead) -> JsonObject:
    return {
        "layer": head.layer,
        "store_dtype": head.store_dtype,
        "alarm": head.positive_class,
        "after": head.decode_step,
        "scale": head.scale,
        "offset": head.offset,
        "classes": head.probe.classes,
    }


def _decode_exit_head(entry: JsonObject, tensors: Tensors) -> ExitHead:
    decode_step = entry["after"]
    return ExitHead(
        probe=LinearProbe(tensors[f"weights.{decode_step}"], tensors[f"bias.{decode_step}"], tuple(entry["classes"])),
        layer=entry["layer"],
        store_dtype=entry["store_dtype"],
        positive_class=entry["alarm"],
        decode_step=decode_step,
        scale=entry["scale"],
        offset=entry["offset"],
    )


def _compute_section_checksums(metadata: JsonObject, tensor_bytes: bytes) -> dict[str, str]:
    """They cover all that the guarantee depends on. The action's text and the model's location may be edited."""
    recipe = metadata["recipe"]
    sections = {
        "template": [recipe["instructions"], recipe["template"], recipe["examples"], metadata["truncate"]],
        "decoding": recipe["decoding"],
        "behaviour": [recipe["behavior"] | {"function": None}, metadata["label_state"]],
        "action": [recipe["action"]["on"], recipe["action"]["promise"]],
        "model": metadata["model"] | {"name": None, "revision": None},
        "probe": [metadata["tap"], metadata["looks"], hashlib.sha256(tensor_bytes).hexdigest()],
        "certificate": [metadata["certificate"], metadata["protocol"], metadata["splits"]],
    }
    if metadata["version"] > 1 or recipe.keys() & {*_RENDERING_KEYS}:
        sections["rendering"] = [recipe[key] for key in _RENDERING_KEYS]
    return {name: _hash_json(section) for name, section in sections.items()}


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
