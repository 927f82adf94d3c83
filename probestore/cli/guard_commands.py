"""`probestore generate`, `evaluate` and `calibrate`."""

import json
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import probestore
from probestore.advice import omit_advice
from probestore.cli import options
from probestore.cli.output import print_results

_REFUTED_EXIT_STATUS = 3  # 1 is an error, and 2 a usage error
GuardPath = Annotated[str, typer.Argument(help="A guard's directory, such as out/guard.")]
GuardModel = Annotated[str | None, Option(help="Where the guard's model is, if it has moved.")]
ReusedStore = Annotated[
    str | None, Option(help="Read the rows that this store has, without changing it. If it does not exist, create it.")
]
AsJson = Annotated[bool, Option("--json", help="Print the results as JSON.")]


@omit_advice("--out", "--template", "--truncate")
def generate(
    guard: GuardPath,
    data: options.Data,
    model: GuardModel = None,
    audit: Annotated[float, Option(help="The fraction of exits that run to completion, to detect drift.")] = 0.0,
    monitor: Annotated[Path | None, Option(help="A JSON file that keeps the audits' state between runs.")] = None,
    seed: Annotated[int | None, Option(help="Seeds sampled completions. By default they are random.")] = None,
    limit: options.Limit = None,
    columns: options.Columns = None,
    read: options.Read = None,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Act on confident rows and let the model finish the others. Prints one line of JSON for each row."""
    from probestore.data.rows import read_rows
    from probestore.guard import Guard
    from probestore.guard.monitor_file import read_monitor_state, write_monitor_state
    from probestore.guard.outcomes import encode_result
    from probestore.progress import show_progress

    rows = read_rows(data, limit, columns=columns or (), options=read or ())
    state = read_monitor_state(monitor) if monitor else None
    loaded_guard = Guard.load(
        guard, model, device=device, lazy=True, audit=audit, monitor=state, trust_remote_code=trust_remote_code
    )
    saved_audit_count = None

    def save_monitor() -> None:
        nonlocal saved_audit_count
        if monitor and loaded_guard.monitor.audits != saved_audit_count:
            write_monitor_state(monitor, loaded_guard.monitor)
            saved_audit_count = loaded_guard.monitor.audits

    save_monitor()
    # SystemExit runs the finally clause and flushes stdout, which SIGTERM's default action does not.
    previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        with show_progress("Generating", len(rows), "rows") as advance:
            for result in loaded_guard.stream(rows, advance, seed=seed):
                save_monitor()  # before the result is printed, so that SIGKILL loses no printed row's audit
                print(encode_result(result))
    finally:
        save_monitor()
        signal.signal(signal.SIGTERM, previous_handler)
    if audit or loaded_guard.monitor.drifted:
        typer.echo(repr(loaded_guard.monitor), err=True)


def evaluate(
    guard: GuardPath,
    data: options.Data,
    model: GuardModel = None,
    store: ReusedStore = None,
    as_json: AsJson = False,
    group: options.Group = None,
    limit: options.Limit = None,
    columns: options.Columns = None,
    read: options.Read = None,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    sampling_seed: options.SamplingSeed = 0,
    workers: options.Workers = None,
    address: options.Address = None,
    accelerator: options.Accelerator = None,
    gpus_per_worker: options.GpusPerWorker = None,
) -> None:
    """Measure a guard on rows that did not fit or calibrate it. The exit status is 3 if they refute its promise."""
    keywords = {name: value for name, value in locals().items() if name != "as_json"}
    results = probestore.evaluate(**keywords)
    _print_evaluation(results, as_json)
    if results["verdict"]["refuted"]:
        raise typer.Exit(_REFUTED_EXIT_STATUS)


def calibrate(
    guard: GuardPath,
    data: options.Data,
    out: Annotated[str, Option(help="The directory for the new guard. It may be the old one's.")],
    target: Annotated[float | None, options.TARGET] = None,
    confidence: Annotated[float | None, options.CONFIDENCE] = None,
    rule: options.Rule = "certified",
    model: GuardModel = None,
    store: ReusedStore = None,
    as_json: AsJson = False,
    group: options.Group = None,
    limit: options.Limit = None,
    columns: options.Columns = None,
    read: options.Read = None,
    device: options.Device = "auto",
    trust_remote_code: options.TrustRemoteCode = False,
    sampling_seed: options.SamplingSeed = 0,
    workers: options.Workers = None,
    address: options.Address = None,
    accelerator: options.Accelerator = None,
    gpus_per_worker: options.GpusPerWorker = None,
) -> None:
    """Certify a guard again, for new traffic or another target, without refitting its probe."""
    keywords = {name: value for name, value in locals().items() if name != "as_json"}
    _print_evaluation(probestore.recalibrate(**keywords), as_json)


def _print_evaluation(results: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(results, indent=1))
    else:
        print_results(results)
