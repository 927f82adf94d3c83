"""The settings of a copy. They equal a harvest's only if that harvest would have stored the same data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from probestore.config import StoreDtype, validate_choice
from probestore.errors import InvalidInputError, ModelMismatchError
from probestore.layers import RESIDUAL, Layer, LayerChoice, resolve_layers
from probestore.store.catalog import Catalog
from probestore.store.format import HarvestSettings
from probestore.tokens import validate_token_selection


@dataclass(frozen=True)
class CopyOptions:
    """None keeps what the sources have."""

    layers: LayerChoice | None
    hook_points: str | Sequence[str] | None
    tokens: str | None
    store_dtype: str | None


def resolve_copy_settings(sources: Sequence[Catalog], options: CopyOptions, keeps_row_indices: bool) -> HarvestSettings:
    """Raise unless every source gives the same settings and has the same rendering version."""
    all_settings = [_convert_settings(source, options) for source in sources]
    rounded_from = tuple(sorted({dtype for settings in all_settings for dtype in settings.rounded_from}))
    # A sample's random stream depends on its row's index, and a document's windows must be complete and in order.
    depends_on_indices = bool(all_settings[0].sampling or all_settings[0].window)
    is_renumbered = all_settings[0].is_renumbered or (depends_on_indices and not keeps_row_indices)
    first, *others = (replace(item, rounded_from=rounded_from, is_renumbered=is_renumbered) for item in all_settings)
    for source, settings in zip(sources[1:], others, strict=True):
        differences = settings.find_differences(first, ("in the first", "in the second"))
        if source.metadata.rendering_version != sources[0].metadata.rendering_version:
            differences.append("the rendering version")
        if differences:
            is_same_model = source.metadata.model.has_same_hashes(sources[0].metadata.model)
            raise (InvalidInputError if is_same_model else ModelMismatchError)(
                f"{sources[0].storage.location} and {source.storage.location} cannot be merged; "
                f"what differs: {', '.join(differences)}"
            )
    return first


def select_stored_layers(source: Catalog, layers: LayerChoice | None) -> tuple[Layer, ...]:
    stored_layers = source.metadata.settings.layers
    if layers is None or (isinstance(layers, str) and layers == "all"):
        return stored_layers
    selected_layers = resolve_layers(layers, source.metadata.model.layer_count)
    if missing_layers := [layer for layer in selected_layers if layer not in stored_layers]:
        raise InvalidInputError(
            f"layer {missing_layers[0]} is not stored: {source.storage.location} has "
            f"{', '.join(map(str, stored_layers))}"
        )
    return selected_layers


def select_stored_tokens(source: Catalog, tokens: str | None) -> str:
    stored_tokens = source.metadata.settings.tokens
    if tokens is not None and validate_token_selection(tokens) and stored_tokens != "all":
        raise InvalidInputError(f"tokens cannot be 'all': {source.storage.location} holds only last tokens")
    return tokens or stored_tokens


def select_stored_widths(source: Catalog, hook_points: str | Sequence[str] | None) -> dict[str, int]:
    widths = source.metadata.settings.get_widths(source.metadata.model.hidden_size)
    if hook_points is None:
        return widths
    names = [name.strip() for name in hook_points.split(",")] if isinstance(hook_points, str) else list(hook_points)
    if not names:
        raise InvalidInputError("hook_points is empty: name at least one hook point")
    if missing_names := [name for name in names if name not in widths]:
        raise InvalidInputError(
            f"hook point {missing_names[0]!r} is not stored: {source.storage.location} has {', '.join(widths)}"
        )
    return {name: width for name, width in widths.items() if name in names}


def _convert_settings(source: Catalog, options: CopyOptions) -> HarvestSettings:
    stored, tokens = source.metadata.settings, select_stored_tokens(source, options.tokens)
    widths = select_stored_widths(source, options.hook_points)
    store_dtype = stored.store_dtype if tokens == "all" else stored.float_dtype
    if options.store_dtype is not None:
        validate_choice("store_dtype", store_dtype := options.store_dtype, StoreDtype)
    if store_dtype == "int8" and tokens == "last":
        raise InvalidInputError("store_dtype cannot be 'int8' with tokens='last': last tokens have 16 bits or more")
    settings = replace(
        stored,
        layers=select_stored_layers(source, options.layers),
        tokens=tokens,
        store_dtype=store_dtype,
        hook_points=tuple(widths),
        hook_point_widths=() if list(widths) == [RESIDUAL] else tuple(widths.values()),
        stores_completions=stored.stores_completions and tokens == "all",
    )
    rounded_from = set(stored.rounded_from)
    if stored.float_dtype not in ("float32", stored.compute_dtype, settings.float_dtype):
        rounded_from.add(stored.float_dtype)
    if stored.is_quantized and not settings.is_quantized:
        rounded_from.add("int8")
    if tokens == "last":  # These were never int8.
        rounded_from.discard("int8")
    return replace(settings, rounded_from=tuple(rounded_from))
