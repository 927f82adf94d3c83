"""What `probestore info` says about a guard or a run. It reads their JSON, because loading a guard imports torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probestore.cli.output import print_fields, print_store_summary
from probestore.errors import CorruptStoreError, InvalidInputError

type Summary = dict[str, Any]

_GUARD_FILE, _RESULTS_FILE, _GUARD_DIRECTORY, _STORE_DIRECTORY = "guard.json", "results.json", "guard", "store.zarr"


def read_summary(location: str) -> Summary:
    """A guard's and a run's have the key "kind". A run's has None for each output that is not written yet."""
    directory = Path(location).expanduser().absolute()
    if (directory / _GUARD_FILE).is_file():
        return _read_guard_summary(directory)
    has_guard = (directory / _GUARD_DIRECTORY / _GUARD_FILE).is_file()
    has_store = (directory / _STORE_DIRECTORY).is_dir()
    if (directory / "zarr.json").exists() or not (has_guard or has_store):
        return _read_store_summary(location)
    has_results = (directory / _RESULTS_FILE).is_file()
    return {
        "kind": "run",
        "location": str(directory),
        "results": _read_results_summary(directory / _RESULTS_FILE) if has_results else None,
        "guard": _read_guard_summary(directory / _GUARD_DIRECTORY) if has_guard else None,
        "store": _read_store_summary(str(directory / _STORE_DIRECTORY)) if has_store else None,
    }


def print_summary(summary: Summary) -> None:
    if "kind" not in summary:
        print_store_summary(summary)
    elif summary["kind"] == "guard":
        _print_guard_summary(summary)
    else:
        results = summary["results"]
        print_fields(run=f"{summary['location']} ({'finished' if results else 'unfinished: run the command again'})")
        if results:
            metrics = [f"{name} {value:.1%}" for name, value in results["test"].items() if value is not None]
            print_fields(
                splits=", ".join(f"{count:,} {name}" for name, count in results["rows"].items()),
                test=", ".join(metrics) or "no rows",
            )
        for output in filter(None, (summary["guard"], summary["store"])):
            print()
            print_summary(output)


def _read_store_summary(location: str) -> Summary:
    from probestore.store.catalog import Catalog
    from probestore.store.storage import open_storage

    return Catalog.load(open_storage(location)).get_summary()


def _read_guard_summary(directory: Path) -> Summary:
    with _translate_read_errors(directory / _GUARD_FILE):
        metadata = json.loads((directory / _GUARD_FILE).read_bytes())
        recipe, model = metadata["recipe"], metadata["model"]
        certificate_keys = ("threshold", "metric", "rule", "target", "confidence", "rows", "counted", "errors")
        return {
            "kind": "guard",
            "location": str(directory),
            "version": metadata["version"],
            "recipe": recipe["name"],
            "action": recipe["action"]["kind"],
            "model": {key: model[key] for key in ("name", "revision", "compute_dtype")},
            "probes": [{"layer": head["layer"], "after": head["after"]} for head in metadata["looks"]],
            "protocol": metadata["protocol"],
            "certificate": {key: metadata["certificate"][key] for key in certificate_keys},
        }


def _read_results_summary(path: Path) -> Summary:
    with _translate_read_errors(path):
        results = json.loads(path.read_bytes())
        metrics = {name: results["test"][name] for name in ("coverage", "consistency", "recall")}
        return {"rows": dict(results["rows"]), "test": metrics}


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise CorruptStoreError(f"{path} is damaged: {type(error).__name__}: {error}") from None


def _print_guard_summary(summary: Summary) -> None:
    certificate, model = summary["certificate"], summary["model"]
    target = f"{certificate['metric']} {certificate['target']:g}"
    if certificate["threshold"] is None:
        description = f"none: no threshold reaches {target}"
    else:
        confidence = f" at confidence {certificate['confidence']:g}" if certificate["rule"] == "certified" else ""
        description = f"target {target}{confidence}, by rule {certificate['rule']} and protocol {summary['protocol']}"
    probes = (
        f"layer {probe['layer']}, after {f'{probe["after"]} generated tokens' if probe['after'] else 'the prompt'}"
        for probe in summary["probes"]
    )
    print_fields(
        guard=summary["location"],
        recipe=f"{summary['recipe']}, with action {summary['action']}",
        model=f"{model['name']}, computed in {model['compute_dtype']}",
        probes="; ".join(probes),
        certificate=description,
        calibration="{rows:,} rows: {counted:,} counted, {errors:,} errors".format_map(certificate),
    )
