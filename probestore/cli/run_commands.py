"""`probestore run` and `demo`."""

import shlex
import sys
from typing import Annotated

import typer
from typer import Option

from probestore.advice import omit_advice
from probestore.cli import options
from probestore.cli.options import GUARANTEE_PANEL
from probestore.cli.output import print_dry_run, print_results
from probestore.config import ClusterConfig, HarvestConfig, InputConfig, ModelConfig, RunConfig
from probestore.data.input_path import InputPath

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REPORT_PANEL = "Report"


def run(
    recipe: Annotated[str, typer.Argument(help="A name from `probestore recipes`, or a TOML file.")],
    data: options.Data,
    model: options.Model,
    out: Annotated[str, Option(help="The directory for the store, guard, results and report.")],
    target: Annotated[float, options.TARGET] = 0.9,
    confidence: Annotated[float, options.CONFIDENCE] = 0.9,
    rule: options.Rule = "certified",
    recall: Annotated[
        bool,
        Option("--recall", help="For an alarm: the target is its recall of failures.", rich_help_panel=GUARANTEE_PANEL),
    ] = False,
    group: options.Group = None,
    split_column: Annotated[
        str | None,
        Option(help="Take each row's split from this column.", metavar="COLUMN", rich_help_panel=GUARANTEE_PANEL),
    ] = None,
    seed: Annotated[int, Option(help="The seed of the splits.", rich_help_panel=GUARANTEE_PANEL)] = 0,
    protocol: options.Protocol = "traffic",
    checkpoints: Annotated[
        str | None,
        Option(help="Add exit points after these numbers of tokens, as in 4,8,16.", rich_help_panel=GUARANTEE_PANEL),
    ] = None,
    sweeps: Annotated[
        bool, Option(help="Run the report's ablations. They do not affect the guard.", rich_help_panel=_REPORT_PANEL)
    ] = True,
    direct_baseline: Annotated[
        bool,
        Option("--direct-baseline", help="Compare with answers without reasoning.", rich_help_panel=_REPORT_PANEL),
    ] = False,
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
    tokens: options.Tokens = "all",
    store_dtype: options.StoreDtype = "bfloat16",
    compress: options.Compress = False,
    dry_run: options.DryRun = False,
    sampling_seed: options.SamplingSeed = 0,
    workers: options.Workers = None,
    address: options.Address = None,
    accelerator: options.Accelerator = None,
    gpus_per_worker: options.GpusPerWorker = None,
) -> None:
    """Harvest, label, fit and certify a guard. Run it again to resume, or with another target to reuse the store."""
    keywords = locals()
    from probestore.workflows.run_workflow import plan_run

    job = plan_run(
        recipe,
        data,
        model,
        out,
        ModelConfig.from_keywords(keywords),
        InputConfig.from_keywords(keywords),
        HarvestConfig.from_keywords(keywords),
        RunConfig.from_keywords(keywords),
    )
    if dry_run:
        print_dry_run(job.harvest, target, confidence)
        return
    with job.harvest.open_cluster(ClusterConfig.from_keywords(keywords)) as cluster:
        results = job.run(cluster, shlex.join(["probestore", *sys.argv[1:]]))
    print_results(results)
    typer.echo(f"Saved in {out}: guard/, report.html, results.json, store.zarr/ and examples.html, which quotes rows")


@omit_advice("--layers", "--limit", "--tokens")
def demo(out: Annotated[str, Option(help="The directory for the results.")] = "out/demo") -> None:
    """Run the main job on a small synthetic sample, with a 135M model."""
    from probestore.recipes.loader import sample_path

    typer.echo("The demo's reviews are synthetic and model-labelled: its figures show the flow, and measure nothing.")
    run("cot-sentiment", [InputPath(str(sample_path()))], DEMO_MODEL, out, target=0.95, workers=1)
