"""`harvest`, and the validation and planning that precede it."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from probestore.cluster import Cluster
from probestore.config import (
    Checkpoints,
    ClusterConfig,
    ComputeDtype,
    HarvestConfig,
    InputConfig,
    KeyValuePairs,
    ModelConfig,
    OnConflict,
    StoreDtype,
    TokenSelection,
)
from probestore.data.chats import parse_json_object
from probestore.data.prompts import Prompt
from probestore.data.rows import DataSource
from probestore.data.template import Template
from probestore.engine import Engine
from probestore.errors import InvalidInputError
from probestore.harvesting.job import HarvestJob
from probestore.harvesting.prompt_texts import RenderingOptions
from probestore.harvesting.sampling import build_sampling_settings
from probestore.harvesting.windows import WindowCutter
from probestore.layers import RESIDUAL, LayerChoice, resolve_layers
from probestore.models.architectures import is_masked_language_model
from probestore.models.source import ModelSource
from probestore.models.sublayers import parse_hook_points
from probestore.prompt_types import RENDERING_VERSION
from probestore.store import HarvestSettings, Store
from probestore.store.metadata import read_rendering_version
from probestore.store.storage import open_storage


def harvest(
    prompts: DataSource,
    model: Any,
    out: str | os.PathLike[str],
    *,
    template: Template | Prompt | None = None,
    inputs: pa.Table | None = None,
    limit: int | None = None,
    columns: KeyValuePairs = (),
    read: KeyValuePairs = (),
    truncate: bool = False,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
    continue_final_message: bool = False,
    layers: LayerChoice = "all",
    hook_points: str | Sequence[str] = RESIDUAL,
    tokens: TokenSelection = "all",
    window: int | None = None,
    max_new_tokens: int = 0,
    stop: str | None = None,
    checkpoints: Checkpoints = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    sampling_seed: int = 0,
    store_dtype: StoreDtype = "bfloat16",
    compress: bool = False,
    append: bool = False,
    on_conflict: OnConflict = "error",
    tokenizer: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    compute_dtype: ComputeDtype = "auto",
    device: str = "auto",
    workers: int | None = None,
    address: str | None = None,
    accelerator: str | None = None,
    gpus_per_worker: float | None = None,
    cluster: Cluster | None = None,
) -> Store:
    """Store a model's hidden states for each prompt. A repeated call computes only what the store lacks.

    Args:
        prompts: Strings, chats, a table, or paths of files of rows. They are streamed.
        model: A hub name, a directory, or a loaded model, which runs in this process.
        out: The store's directory or s3:// URL.
        template: Renders each row as a prompt, as in "Review: {{ text }}".
        inputs: Columns to store instead of those of `prompts`, with one row for each prompt.
        limit: Read only this many rows.
        columns: Column aliases, as in {"text": "sentence"}.
        read: File parsing options, as in {"encoding": "cp1252"}.
        truncate: Drop the start of a prompt that exceeds the model's context, instead of raising.
        chat_template_kwargs: Default variables of the model's chat template, as a mapping or JSON.
        continue_final_message: Leave a chat's final assistant message open.
        layers: "all", or block indices and ranges such as "8-12", which include both ends. A negative index counts
            from the end, and "embed" is the input to block 0.
        hook_points: Any of "residual", "attention_output", "mlp_output", "attention_heads", "mlp_hidden", and module
            paths with * for the layer.
        tokens: Store all tokens, or each prompt's last.
        window: Cut each prompt into rows of at most this many tokens, each with BOS where the model has one.
        max_new_tokens: Also store a completion of up to this many tokens.
        stop: A regular expression that ends a completion.
        checkpoints: Also store the states after these numbers of generated tokens, or of "all" of them.
        temperature, top_k, top_p, min_p, repetition_penalty: Sampling parameters. With none, decoding is greedy.
            With any, `temperature` defaults to 1, and 0 is greedy.
        sampling_seed: Together with a row's index in the store, it determines the row's random stream.
        store_dtype: The dtype of stored states. With "int8", last tokens and numbered checkpoints are bfloat16.
        compress: Compress states with zstd.
        append: Add the rows after those of another file.
        on_conflict: With `append`, how to treat rows that resemble a stored file's but differ from them.
        tokenizer: A tokenizer, or its name or directory, if it is not the model's.
        revision: The model's branch, tag or commit.
        trust_remote_code: Run the code that comes with the model.
        compute_dtype: "auto" is the checkpoint's dtype if the hardware supports it, else float32.
        device: "auto", "cpu", "cuda", or one GPU such as "cuda:1".
        workers: The number of model replicas. By default one for each GPU, else one.
        address: The address of a Ray cluster to join.
        accelerator: Use only this Ray accelerator type.
        gpus_per_worker: The number of GPUs that each replica spans, or a fraction of one.
        cluster: An open cluster, used instead of the previous four.

    Returns:
        The finished store.

    Raises:
        InvalidInputError: An argument or a row is invalid, or differs from what the store was harvested with.
        ModelMismatchError: The weights or the tokenizer differ from the store's.
        CorruptStoreError: The existing store's metadata is corrupt.
        ClusterError: The workers cannot start, or fail on every attempt.

    Example:
        >>> store = ps.harvest(["A joy.", "Far too long."], "openai-community/gpt2", "acts.zarr", layers=[5, -1])
        >>> store.last(5).shape
        torch.Size([2, 768])
    """
    keywords = locals()
    job = plan_harvest(
        prompts,
        model,
        out,
        ModelConfig.from_keywords(keywords),
        InputConfig.from_keywords(keywords),
        HarvestConfig.from_keywords(keywords),
        template=template,
        inputs=inputs,
    )
    if cluster and not job.is_model_loaded:
        return job.run(cluster)
    with job.open_cluster(ClusterConfig.from_keywords(keywords)) as new_cluster:
        return job.run(new_cluster)


def plan_harvest(
    prompts: DataSource,
    model: Any,
    out: str | os.PathLike[str],
    model_config: ModelConfig = ModelConfig(),
    input_config: InputConfig = InputConfig(),
    harvest_config: HarvestConfig = HarvestConfig(),
    *,
    template: Template | Prompt | None = None,
    inputs: pa.Table | None = None,
    rendering_version: int = RENDERING_VERSION,
) -> HarvestJob:
    """Validate and plan a harvest, without loading weights or writing.

    `rendering_version` is that of a guard that will read the states. The store's own applies too.
    """
    params, max_new_tokens = harvest_config.get_sampling_params(), harvest_config.max_new_tokens
    decode_steps = harvest_config.resolve_decode_steps()
    if template is not None and not isinstance(template, Template):
        template = Template(template)
    rendering = RenderingOptions(
        parse_json_object(input_config.chat_template_kwargs, "chat_template_kwargs"),
        input_config.continue_final_message,
        min(rendering_version, read_rendering_version(open_storage(out))),
    )
    source, compute_dtype = _resolve_model(model, model_config)
    if max_new_tokens and is_masked_language_model(source.config):
        raise InvalidInputError(
            f"model {source.name!r} is a masked language model, so it cannot generate: "
            f"max_new_tokens must be 0, not {max_new_tokens}"
        )
    if window := harvest_config.window and int(harvest_config.window):
        WindowCutter.from_source(source, window).validate_window(source.prompt_tokenizer.max_tokens, max_new_tokens)
    layers = resolve_layers(harvest_config.layers, source.config.get_text_config().num_hidden_layers)
    hook_points = parse_hook_points(harvest_config.hook_points)
    hook_point_widths = source.find_hook_point_widths(hook_points, layers)
    identity = source.identity  # This downloads the weights.
    settings = HarvestSettings(
        weights_hash=identity.weights_hash,
        tokenizer_hash=identity.tokenizer_hash,
        layers=layers,
        hook_points=hook_points,
        hook_point_widths=hook_point_widths,
        tokens=harvest_config.tokens,
        compute_dtype=compute_dtype,
        store_dtype=harvest_config.store_dtype,
        max_new_tokens=int(max_new_tokens),
        stop=params.stop,
        decode_steps=decode_steps,
        window=window,
        stores_completions=harvest_config.stores_completions,
        sampling=build_sampling_settings(params, harvest_config.sampling_seed),
    )
    return HarvestJob(
        rows=prompts,
        inputs=inputs,
        template=template,
        model=model if isinstance(model, Engine) else source,
        settings=settings,
        out=out,
        config=harvest_config,
        input_config=input_config,
        device=model_config.device,
        rendering=rendering,
    )


def _resolve_model(model: Any, config: ModelConfig) -> tuple[ModelSource, str]:
    """The model's source and compute dtype. The dtype stays "auto" until weights are loaded."""
    if isinstance(model, Engine):
        if config.compute_dtype not in ("auto", model.dtype):
            raise InvalidInputError(f"the engine computes in {model.dtype}, not compute_dtype={config.compute_dtype!r}")
        return model.source, model.dtype
    if not isinstance(model, ModelSource):
        model = ModelSource(model, config.tokenizer, config.revision, config.trust_remote_code)
    return model, config.compute_dtype if model.loaded is None else model.resolve_dtype(config.compute_dtype)
