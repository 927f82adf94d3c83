"""Arguments and options that several commands share, so that each is named and explained once."""

from typing import Annotated

from typer import Argument, Option

from probestore.config import CalibrationRule, SplitProtocol
from probestore.data.input_path import InputPath

_INPUT, _MODEL, _STORE, _CLUSTER = "Input", "Model", "Store", "Workers"
_SAMPLING, GUARANTEE_PANEL = "Sampling", "Guarantee"

Data = Annotated[
    list[InputPath],
    Argument(
        parser=InputPath,
        metavar="DATA...",
        help="Files, directories or glob patterns of rows: JSON Lines, JSON, CSV, TSV, Parquet, Arrow or text.",
    ),
]
StorePath = Annotated[str, Argument(help="A store: a directory or an s3:// URL.")]

Limit = Annotated[int | None, Option(help="Take only the first N rows.", metavar="N", rich_help_panel=_INPUT)]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        help="Give a column another name, as in text=sentence. Repeatable.",
        metavar="NAME=COLUMN",
        rich_help_panel=_INPUT,
    ),
]
Read = Annotated[
    list[str] | None,
    Option(
        "--read",
        help="How to read the file: format, encoding, delimiter, quotes, skip or names. Repeatable.",
        metavar="KEY=VALUE",
        rich_help_panel=_INPUT,
    ),
]
Truncate = Annotated[
    bool, Option("--truncate", help="Drop the start of prompts that are too long.", rich_help_panel=_INPUT)
]
ChatTemplateKwargs = Annotated[
    str | None,
    Option(help="Variables for the model's chat template, as a JSON object.", metavar="JSON", rich_help_panel=_INPUT),
]
ContinueFinalMessage = Annotated[
    bool,
    Option("--continue-final-message", help="Leave a chat's final assistant message open.", rich_help_panel=_INPUT),
]

Model = Annotated[str, Option(help="A name on the Hugging Face hub, or a directory.", rich_help_panel=_MODEL)]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit.", rich_help_panel=_MODEL)]
TrustRemoteCode = Annotated[
    bool,
    Option(
        "--trust-remote-code",
        help="Run the code that comes with the model, or that a guard names.",
        rich_help_panel=_MODEL,
    ),
]
ComputeDtype = Annotated[str, Option(help="auto, float32, bfloat16 or float16.", rich_help_panel=_MODEL)]
Device = Annotated[str, Option(help="auto, cpu, cuda, or one GPU such as cuda:1.", rich_help_panel=_MODEL)]

Layers = Annotated[str, Option(help="all, or a list such as embed,8-12,-1.", rich_help_panel=_STORE)]
HookPoints = Annotated[
    str,
    Option(
        help="A list of residual, attention_output, mlp_output, attention_heads, mlp_hidden and module paths with * "
        "for the layer.",
        rich_help_panel=_STORE,
    ),
]
Tokens = Annotated[
    str, Option(help="Store all tokens, or each prompt's last.", metavar="all|last", rich_help_panel=_STORE)
]
HarvestCheckpoints = Annotated[
    str | None,
    Option(
        help="Also store states after these numbers of generated tokens, or of all of them.",
        metavar="4,8,16|all",
        rich_help_panel=_STORE,
    ),
]
Checkpoints = Annotated[
    str | None,
    Option(help="Also store states after these numbers of generated tokens.", metavar="4,8,16", rich_help_panel=_STORE),
]
StoreDtype = Annotated[str, Option(help="bfloat16, float16, float32 or int8.", rich_help_panel=_STORE)]
Compress = Annotated[
    bool, Option("--compress", help="Compress states with zstd: smaller, and slower to read.", rich_help_panel=_STORE)
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the estimated work and size, and exit.", rich_help_panel=_STORE)
]

Temperature = Annotated[
    float | None,
    Option(help="0 is greedy. With any other sampling option it defaults to 1.", rich_help_panel=_SAMPLING),
]
TopK = Annotated[int | None, Option(help="Sample from this many most likely tokens.", rich_help_panel=_SAMPLING)]
TopP = Annotated[
    float | None, Option(help="Sample from the fewest tokens with this total probability.", rich_help_panel=_SAMPLING)
]
MinP = Annotated[
    float | None, Option(help="Exclude tokens under this fraction of the top probability.", rich_help_panel=_SAMPLING)
]
RepetitionPenalty = Annotated[
    float | None, Option(help="Above 1, lowers the logits of tokens that occurred.", rich_help_panel=_SAMPLING)
]
SamplingSeed = Annotated[int, Option(help="The seed of sampled completions.", rich_help_panel=_SAMPLING)]

TARGET = Option(help="The minimum fraction of the guard's actions that are correct.", rich_help_panel=GUARANTEE_PANEL)
CONFIDENCE = Option(help="The probability with which the promise holds.", rich_help_panel=GUARANTEE_PANEL)
Rule = Annotated[
    CalibrationRule,
    Option(help="The empirical rule is the paper's, and has no guarantee.", rich_help_panel=GUARANTEE_PANEL),
]
Group = Annotated[
    str | None,
    Option(help="Rows with one value here are not independent.", metavar="COLUMN", rich_help_panel=GUARANTEE_PANEL),
]
Protocol = Annotated[
    SplitProtocol,
    Option(help="All rows, or rows filtered as for the paper's tables.", rich_help_panel=GUARANTEE_PANEL),
]

Workers = Annotated[int | None, Option(help="By default one for each GPU, else one.", rich_help_panel=_CLUSTER)]
Address = Annotated[str | None, Option(help="Join the Ray cluster at this address.", rich_help_panel=_CLUSTER)]
Accelerator = Annotated[
    str | None, Option(help="Use only this Ray accelerator type, such as A40.", rich_help_panel=_CLUSTER)
]
GpusPerWorker = Annotated[
    float | None, Option(help="GPUs for each copy of the model; a fraction shares one.", rich_help_panel=_CLUSTER)
]
