"""`probestore harvest`, `info` and `verify`."""

import json
from typing import Annotated

import typer

from probestore.cli import options
from probestore.cli.output import print_dry_run, print_store_summary
from probestore.cli.summaries import print_summary, read_summary
from probestore.config import ClusterConfig, HarvestConfig, InputConfig, ModelConfig, OnConflict
from probestore.errors import CorruptStoreError

MAX_PRINTED_ISSUES = 50


def harvest(
    data: options.Data,
    model: options.Model,
    out: Annotated[str, typer.Option(help="The store to make, resume or extend: a directory or an s3:// URL.")],
    template: Annotated[str | None, typer.Option(help="Makes each row's prompt, as in 'Review: {{ text }}'.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="Also store a completion of up to this many tokens.")] = 0,
    stop: Annotated[str | None, typer.Option(help="End a completion at this regular expression.")] = None,
    append: Annotated[bool, typer.Option("--append", help="Add these rows after another file's.")] = False,
    on_conflict: Annotated[
        OnConflict,
        typer.Option(help="With --append, the meaning of rows that resemble a stored file's but differ from them."),
    ] = "error",
    limit: options.Limit = None,
    columns: options.Columns = None,
    read: options.Read = None,
    truncate: options.Truncate = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    continue_final_message: options.ContinueFinalMessage = False,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    compute_dtype: options.ComputeDtype = "auto",
    device: options.Device = "auto",
    layers: options.Layers = "all",
    hook_points: options.HookPoints = "residual",
    tokens: options.Tokens = "all",
    window: Annotated[int | None, typer.Option(help="Cut each prompt into rows of at most this many tokens.")] = None,
    checkpoints: options.HarvestCheckpoints = None,
    store_dtype: options.StoreDtype = "bfloat16",
    compress: options.Compress = False,
    dry_run: options.DryRun = False,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    sampling_seed: options.SamplingSeed = 0,
    workers: options.Workers = None,
    address: options.Address = None,
    accelerator: options.Accelerator = None,
    gpus_per_worker: options.GpusPerWorker = None,
) -> None:
    """Store a model's hidden states for each row. Run it again to resume, or with more rows to add them."""
    keywords = locals()
    from probestore.harvesting.api import plan_harvest

    job = plan_harvest(
        data,
        model,
        out,
        ModelConfig.from_keywords(keywords),
        InputConfig.from_keywords(keywords),
        HarvestConfig.from_keywords(keywords),
        template=template,
    )
    if dry_run:
        print_dry_run(job)
        return
    with job.open_cluster(ClusterConfig.from_keywords(keywords)) as cluster:
        store = job.run(cluster)
    print_store_summary(store.get_summary())


def info(
    store: Annotated[str, typer.Argument(help="A store, a guard, or a run's directory.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print a summary of a store, a guard or a run."""
    summary = read_summary(store)
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        print_summary(summary)


def verify(
    store: options.StorePath,
    repair: Annotated[bool, typer.Option("--repair", help="Restore metadata, and delete damaged parts.")] = False,
) -> None:
    """Check every file of a store against its checksums."""
    from probestore.store import integrity
    from probestore.store.storage import open_storage, translate_storage_errors

    storage = open_storage(store)
    with translate_storage_errors(storage, "verify"):
        issues = sorted(integrity.verify_store(storage), key=lambda issue: not issue.is_corrupt)
    corrupt_names = {issue.name for issue in issues if issue.is_corrupt}
    for issue in issues[:MAX_PRINTED_ISSUES]:
        typer.echo(issue.message)
    if len(issues) > MAX_PRINTED_ISSUES:
        typer.echo(f"and {len(issues) - MAX_PRINTED_ISSUES:,} more")
    if not issues:
        typer.echo(f"{storage.location} is finished, and every file is sound.")
    elif repair:
        with translate_storage_errors(storage, "repair"):
            restored, rolled_back = integrity.repair_store(storage, issues)
        is_unfinished = rolled_back or not all(issue.is_corrupt for issue in issues)
        advice = " Run the harvest again to finish the store." if is_unfinished else ""
        typer.echo(f"Records restored: {len(restored):,}. Damaged records withdrawn: {len(rolled_back):,}.{advice}")
    elif corrupt_names:
        raise CorruptStoreError(f"{storage.location} is damaged: verify it with --repair, then run the harvest again")
    else:
        raise CorruptStoreError(f"{storage.location} is unfinished: run the harvest again")
