"""Reading a store."""

from __future__ import annotations  # or inspect.signature fails on types that are imported only for checking

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from probestore.errors import InvalidInputError
from probestore.layers import RESIDUAL, Layer, resolve_layer
from probestore.prompt_types import ROLE_CODES, Role
from probestore.store.annotations import ROLE_COLUMN, TokenAnnotations, get_role_code, locate_role_tokens
from probestore.store.catalog import Catalog
from probestore.store.format import (
    ACTIVATIONS_ARRAY,
    DECODE_STEP_ARRAY,
    LAST_TOKEN_ARRAY,
    PART_COLUMN,
    PROMPT_HASH_COLUMN,
    format_array_name,
)
from probestore.store.part_scorer import PartScorer
from probestore.store.parts import TokenIndex, as_tensor, read_part_text
from probestore.store.score_scan import ScoreScan, scan_quantiles, scan_top_scores, select_part_rows
from probestore.store.scores import TokenScores, score_selections
from probestore.store.selection import (
    PartSelection,
    RowSelector,
    count_selected_rows,
    estimate_layer_bytes,
    get_part_manifests,
    map_in_threads,
    resolve_rows,
    select_parts,
)
from probestore.store.states import StateReader
from probestore.store.token_occurrences import PartRows
from probestore.store.top_tokens import TopTokens
from probestore.tokens import validate_token_selection

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from probestore.cluster import Cluster
    from probestore.store.token_batches import TokenBatches

type LayerSelector = int | str | Iterable[int | str]


class Store:
    """Activations by row, layer and token. Rows are in input order. It pickles, so workers can read it too.

    Every reader raises InvalidInputError for a hook point, layer, row or position that is not stored, CorruptStoreError
    for data that is missing or fails its checksum, and TransientStorageError for a read that may succeed if it is
    retried. An int8 store reads as bfloat16. With `checkpoints="all"`, a row's tokens are its prompt's and then its
    completion's.

    Attributes:
        location: The absolute path or s3:// address.
        settings: The `HarvestSettings` that determine the contents.
        model: The model's name, revision and dimensions.
        prefix: The token ids of the shared prefix.
        layers: The stored layers.
        width: The model's hidden size.
        widths: The width of each stored hook point.
        finished: Whether every row can be read.

    Example:
        store = probestore.open("acts.zarr")
        features, labels = store.last(layer=-1), store.inputs["label"]
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.location = catalog.storage.location
        self.settings = catalog.metadata.settings
        self.model = catalog.metadata.model
        self.prefix = np.array(catalog.metadata.prefix_ids, np.int32)
        self.layers = self.settings.layers
        self.width = self.model.hidden_size
        self.widths = self.settings.get_widths(self.width)
        self.finished = catalog.is_finished

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._catalog,)

    def __len__(self) -> int:
        return self._catalog.row_count

    def __repr__(self) -> str:
        status = "" if self.finished else f" (unfinished: {len(self.finished_rows):,} done)"
        widths = " and ".join(
            f"{width}{'' if name == RESIDUAL else f' at {name}'}" for name, width in self.widths.items()
        )
        return (
            f"<Store {self.location}: {len(self):,} rows{status}, {len(self.layers)} layers of width {widths}, "
            f"{self.settings.tokens} tokens, {self.settings.store_dtype}, {self.model.name}>"
        )

    def get_summary(self) -> dict[str, Any]:
        """Return what `probestore info --json` prints."""
        return self._catalog.get_summary()

    @property
    def finished_rows(self) -> np.ndarray:
        """The indices of the rows that can be read: all of them, unless the store is unfinished."""
        is_committed = np.array([manifest is not None for manifest in self._catalog.part_manifests], bool)
        return np.flatnonzero(is_committed[self._catalog.plan[:, PART_COLUMN]])

    @property
    def prompt_hashes(self) -> np.ndarray:
        """An int64 hash of each row's prompt."""
        return self._catalog.plan[:, PROMPT_HASH_COLUMN].copy()

    @cached_property
    def inputs(self) -> pa.Table:
        """The user's columns."""
        from probestore.store.inputs import read_inputs

        return read_inputs(self._catalog)

    @cached_property
    def records(self) -> pa.Table:
        """Each row's prompt, its token counts, its completion if one was generated, and a window's origin."""
        from probestore.store.texts import read_records
        from probestore.store.windows import add_window_columns

        return add_window_columns(read_records(self._select_parts(None)), self._catalog)

    def last(self, layer: LayerSelector, rows: RowSelector = None, *, hook_point: str = RESIDUAL) -> torch.Tensor:
        """Read the activation at each prompt's last token.

        Args:
            layer: A layer (negative counts from the end) or "embed". A list adds a first dimension to the result.
            rows: A slice, row indices or a boolean mask. All rows by default.
            hook_point: One of the harvest's `hook_points`.

        Returns:
            [rows, width] in the store's dtype.

        Example:
            store.last(layer=[0, 1], rows=[2, 0])  # [2 layers, 2 rows, width]
        """

        array_name = self._get_array_name(LAST_TOKEN_ARRAY, hook_point)

        def read_part(selection: PartSelection, layer_index: int) -> np.ndarray:
            return selection.manifest.open_layer(array_name, layer_index).read_rows(selection.local_indices)

        return self._gather_rows(layer, rows, hook_point, read_part)

    def at(
        self,
        position: int | np.ndarray,
        layer: LayerSelector,
        rows: RowSelector = None,
        own: bool = False,
        *,
        hook_point: str = RESIDUAL,
    ) -> torch.Tensor:
        """Read the activation at one token position of each row.

        Args:
            position: One position for all rows, or one for each. Negative counts from the end.
            layer, rows, hook_point: As for `last`.
            own: Count positions from the end of the shared prefix.

        Returns:
            [rows, width] in the store's dtype.

        Raises:
            InvalidInputError: A row has no such position, or only last tokens are stored.

        Example:
            store.at(0, layer=1, own=True)
        """
        positions, row_count = np.asarray(position), len(resolve_rows(rows, len(self)))
        if positions.dtype.kind not in "iu" or positions.shape not in ((), (row_count,)):
            raise InvalidInputError(
                f"position must be an integer, or one for each of the {row_count} rows, "
                f"not {positions.dtype} values of shape {positions.shape}"
            )
        positions = np.broadcast_to(positions.astype(np.int64), row_count)
        if positions.size and (positions == -1).all() and not self.settings.stores_completions:
            return self.last(layer, rows, hook_point=hook_point)
        array_name = self._get_array_name(ACTIVATIONS_ARRAY, hook_point)

        def read_part(selection: PartSelection, layer_index: int) -> np.ndarray:
            index, local_indices = TokenIndex.from_manifest(selection.manifest), selection.local_indices
            starts, stops = index.prefix_lengths[local_indices] * own, index.lengths[local_indices]
            requested_positions = positions[selection.output_indices]
            absolute_positions = requested_positions + np.where(requested_positions < 0, stops, starts)
            if len(invalid := np.flatnonzero((absolute_positions < starts) | (absolute_positions >= stops))):
                raise InvalidInputError(
                    f"row {self._get_row_index(rows, selection, invalid[0])} has no position "
                    f"{requested_positions[invalid[0]]}, only {(stops - starts)[invalid[0]]} tokens: "
                    "choose rows by `store.lengths()`"
                )
            reader = StateReader(selection.manifest, array_name, layer_index)
            return reader.read_rows(index.locate_tokens(local_indices, absolute_positions))

        return self._gather_rows(layer, rows, hook_point, read_part)

    def generated(
        self, after: int, layer: LayerSelector, rows: RowSelector = None, *, hook_point: str = RESIDUAL
    ) -> torch.Tensor:
        """Read the activation at one generated token of each row.

        Args:
            after: The generated token, counted from 1: one of the harvest's `checkpoints`, or any with "all".
            layer, rows, hook_point: As for `last`.

        Returns:
            [rows, width] in the store's dtype.

        Raises:
            InvalidInputError: `after` is not stored, or a completion has `after` tokens or fewer. With "all", a
                completion's final token is stored too, unless it is the end token.

        Example:
            store.generated(8, layer=-1, rows=[0, 2])
        """
        decode_steps, stores_completions = self.settings.decode_steps, self.settings.stores_completions
        if stores_completions and not (isinstance(after, int | np.integer) and after >= 1):
            raise InvalidInputError(f"after counts generated tokens from 1, so it cannot be {after!r}")
        if not stores_completions and after not in decode_steps:
            raise InvalidInputError(
                f"no states are stored after {after} generated tokens: checkpoints are {decode_steps}"
            )
        array_name = self._get_array_name(ACTIVATIONS_ARRAY if stores_completions else DECODE_STEP_ARRAY, hook_point)

        def require_lengths(selection: PartSelection, part_lengths: Any, min_length: int) -> None:
            lengths = np.asarray(part_lengths)[selection.local_indices]
            if len(invalid := np.flatnonzero(lengths < min_length)):
                raise InvalidInputError(
                    f"row {self._get_row_index(rows, selection, invalid[0])} has no state after {after} generated "
                    f"tokens: its completion ended at token {lengths[invalid[0]]}"
                )

        def read_part(selection: PartSelection, layer_index: int) -> np.ndarray:
            manifest, local_indices, _ = selection
            if not stores_completions:
                require_lengths(selection, manifest.part.completion_lengths, after + 1)
                flat_index = layer_index * len(decode_steps) + decode_steps.index(after)
                return manifest.open_layer(array_name, flat_index).read_rows(local_indices)
            index = TokenIndex.from_manifest(manifest)
            require_lengths(selection, index.generated_counts, after)
            token_indices = index.locate_tokens(local_indices, index.prompt_lengths[local_indices] + after - 1)
            return StateReader(manifest, array_name, layer_index).read_rows(token_indices)

        return self._gather_rows(layer, rows, hook_point, read_part)

    def mean(
        self,
        layer: LayerSelector,
        rows: RowSelector = None,
        own: bool = True,
        *,
        hook_point: str = RESIDUAL,
        role: Role | None = None,
    ) -> torch.Tensor:
        """Read the mean activation over each row's tokens.

        Args:
            layer, rows, hook_point: As for `last`.
            own: Exclude the shared prefix. It does not apply with `role`.
            role: Average all the tokens that have this role in `token_roles`.

        Returns:
            [rows, width] in float32.

        Raises:
            InvalidInputError: Only last tokens are stored, or a row has no token with `role`.

        Example:
            store.mean(layer=1)
        """
        array_name = self._get_array_name(ACTIVATIONS_ARRAY, hook_point)

        def read_part(selection: PartSelection, layer_index: int) -> np.ndarray:
            index = TokenIndex.from_manifest(selection.manifest)
            if role is None:
                token_indices, offsets = index.locate_rows(selection.local_indices, own)
            else:
                token_indices, offsets = locate_role_tokens(selection.manifest, index, selection.local_indices, role)
                if len(empty := np.flatnonzero(np.diff(offsets, append=len(token_indices)) == 0)):
                    raise InvalidInputError(
                        f"row {self._get_row_index(rows, selection, empty[0])} has no token with role {role!r}: "
                        "choose rows by `store.token_roles(row)`"
                    )
            return StateReader(selection.manifest, array_name, layer_index).read_means(token_indices, offsets)

        return self._gather_rows(layer, rows, hook_point, read_part, np.dtype(np.float32))

    def lengths(self, rows: RowSelector = None, own: bool = False) -> np.ndarray:
        """Count the tokens of each row.

        Args:
            rows: As for `last`.
            own: Exclude the shared prefix.

        Returns:
            [rows] in int64.

        Example:
            store.at(4, layer=1, rows=store.lengths() > 4)
        """
        selections = self._select_parts(rows)
        lengths = np.empty(count_selected_rows(selections), np.int64)
        for selection in selections:
            index = TokenIndex.from_manifest(selection.manifest)
            lengths[selection.output_indices] = (index.lengths - index.prefix_lengths * own)[selection.local_indices]
        return lengths

    def activations(
        self, row: int, layer: LayerSelector, own: bool = False, *, hook_point: str = RESIDUAL, role: Role | None = None
    ) -> torch.Tensor:
        """Read the activations of every token of one row.

        Args:
            row: The row's index.
            layer, hook_point: As for `last`.
            own: Exclude the shared prefix.
            role: Keep only the tokens that have this role in `token_roles`. There may be none.

        Returns:
            [tokens, width] in the store's dtype.

        Raises:
            InvalidInputError: Only last tokens are stored.

        Example:
            store.activations(row=2, layer=1)
        """
        array_name = self._get_array_name(ACTIVATIONS_ARRAY, hook_point)
        selection, _, token_indices = self._locate_row(row, own)
        if role is not None:
            token_indices = token_indices[get_role_code(role) == self._read_annotations(row, own)[:, ROLE_COLUMN]]
        readers = [StateReader(selection.manifest, array_name, index) for index in self._get_layer_indices(layer)]
        activations = np.stack([reader.read_rows(token_indices) for reader in readers])
        return as_tensor(activations if _is_layer_list(layer) else activations[0])

    def token_ids(self, row: int, own: bool = False) -> torch.Tensor:
        """Read the token ids of one row.

        Args:
            row, own: As for `activations`.

        Returns:
            [tokens] in int64.

        Example:
            store.token_ids(row=2)
        """
        _, index, token_indices = self._locate_row(row, own)
        return as_tensor(index.token_ids[token_indices].astype(np.int64))

    def token_texts(self, row: int, own: bool = False) -> list[str]:
        """Read the text of each token of one row, without a tokenizer.

        Args:
            row, own: As for `activations`.

        Returns:
            A string for each token.

        Example:
            store.token_texts(row=2)
        """
        selection, index, token_indices = self._locate_row(row, own)
        vocabulary = read_part_text(selection.manifest).vocabulary
        return [vocabulary[token_id] for token_id in index.token_ids[token_indices].tolist()]

    def token_offsets(self, row: int, own: bool = False) -> np.ndarray:
        """Read the character range of each token of one row in its stored prompt, `store.records["prompt"]`.

        A token that is not in the prompt, such as an added BOS or a generated token, has an empty range.

        Args:
            row, own: As for `activations`.

        Returns:
            [tokens, 2] in int64: each token's start and end.

        Raises:
            InvalidInputError: The row was harvested in store format 1.

        Example:
            store.token_offsets(row=2)
        """
        return self._read_annotations(row, own)[:, :ROLE_COLUMN].astype(np.int64)

    def token_roles(self, row: int, own: bool = False) -> list[str | None]:
        """Read the role of each token of one row.

        Args:
            row, own: As for `activations`.

        Returns:
            "system", "user", "assistant" or "tool" in a chat's message, "completion" if generated, and otherwise None.

        Raises:
            InvalidInputError: The row was harvested in store format 1.

        Example:
            store.token_roles(row=2)
        """
        role_names = {code: name for name, code in ROLE_CODES.items()}
        return list(map(role_names.get, self._read_annotations(row, own)[:, ROLE_COLUMN].tolist()))

    def token_batches(
        self,
        layer: LayerSelector,
        batch_size: int = 4096,
        shuffle: bool = True,
        seed: int = 0,
        buffer_bytes: int = 1 << 28,
        *,
        hook_point: str = RESIDUAL,
        rows: RowSelector = None,
        skip_first: int = 0,
        return_indices: bool = False,
        device: str | torch.device = "cpu",
    ) -> TokenBatches:
        """Iterate over every stored token once, in bounded memory.

        Args:
            layer: As for `last`. The layers of a list hold the same tokens, in the same order.
            batch_size: Tokens in each batch. Only a loader worker's last batch is smaller.
            shuffle: Draw tokens in random order, and not in storage order.
            seed: Determines the random order.
            buffer_bytes: The size of each loader worker's shuffle buffer, for all layers together.
            hook_point: As for `last`.
            rows: As for `last`. Only the tokens of these rows are yielded.
            skip_first: The number of leading positions of each row to leave out.
            return_indices: Yield (activations, indices), with each token's row and position in int64 [batch_size, 2].
                A stored token that several rows share has the lowest of them.
            device: Where batches are. A thread copies them to a GPU ahead of use, so loader workers cannot be used.

        Returns:
            A torch IterableDataset of [batch_size, width] tensors, or [layers, batch_size, width] for a list.

        Raises:
            InvalidInputError: An argument is out of range, only last tokens are stored, or a row is unfinished.

        Example:
            torch.utils.data.DataLoader(store.token_batches([0, 1], skip_first=1), batch_size=None, num_workers=2)
        """
        from probestore.models.devices import resolve_device
        from probestore.store.token_batches import TokenBatches
        from probestore.store.token_blocks import TokenQuery

        array_name, layer_indices = self._get_array_name(ACTIVATIONS_ARRAY, hook_point), self._get_layer_indices(layer)
        if not layer_indices:
            raise InvalidInputError("layer is empty: name at least one layer")
        for name, value, minimum in (("batch_size", batch_size, 1), ("skip_first", skip_first, 0), ("seed", seed, 0)):
            if not isinstance(value, int | np.integer) or value < minimum:
                raise InvalidInputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        needs_locations = rows is not None or skip_first > 0 or return_indices
        if needs_locations:
            parts = select_part_rows(self._catalog, rows)
        else:  # Without reading the plan, which has an entry for every row.
            manifests, no_rows = get_part_manifests(self._catalog, range(self._catalog.part_count)), np.arange(0)
            parts = [PartRows(manifest, no_rows, no_rows) for manifest in manifests]
        return TokenBatches(
            parts,
            TokenQuery(array_name, layer_indices, skip_first, needs_locations),
            _is_layer_list(layer),
            batch_size,
            seed if shuffle else None,
            buffer_bytes,
            return_indices,
            resolve_device(device),
        )

    def score(
        self,
        weights: Any,
        bias: Any,
        layer: int | str,
        tokens: Literal["last", "all"] = "last",
        rows: RowSelector = None,
        cluster: Cluster | None = None,
        device: str | torch.device = "auto",
        *,
        hook_point: str = RESIDUAL,
    ) -> torch.Tensor | TokenScores:
        """Score activations with linear probes, holding only the scores in memory.

        Args:
            weights: [probes, width], as a tensor or an array.
            bias: [probes].
            layer: One layer.
            tokens: Score each prompt's last token, or all of its tokens.
            rows, hook_point: As for `last`.
            cluster: From `probestore.cluster.open_cluster`. Its workers read the store and return the scores.
            device: "cpu", "cuda" or one GPU such as "cuda:1". "auto" is a GPU if there is one. Results are on the CPU.

        Returns:
            [rows, probes] in float32 for "last", and a `TokenScores` for "all".

        Raises:
            InvalidInputError: A shape is wrong, or `tokens` is "all" and only last tokens are stored.

        Example:
            store.score(torch.randn(4, store.width), torch.zeros(4), layer=1)
        """
        kind = ACTIVATIONS_ARRAY if validate_token_selection(tokens) else LAST_TOKEN_ARRAY
        scorer = self._create_scorer(kind, hook_point, layer, weights, bias, device)
        return score_selections(scorer, self._select_parts(rows), cluster)

    def score_quantiles(
        self,
        weights: Any,
        bias: Any = None,
        *,
        layer: int | str,
        hook_point: str = RESIDUAL,
        quantiles: float | Sequence[float | str],
        rows: RowSelector = None,
        own: bool = False,
        cluster: Cluster | None = None,
        device: str | torch.device = "auto",
    ) -> torch.Tensor:
        """Compute exact quantiles of each probe's scores over every token, without holding the scores.

        A token counts once for each row that has it. Quantile q of n scores is the ceil(q * n)-th lowest, and the
        lowest for 0, as in NumPy's `inverted_cdf`.

        Args:
            weights, layer, hook_point, rows, device: As for `score`.
            bias: [probes]. Zero by default.
            quantiles: A level from 0 to 1, or a list of them.
            own: Exclude the shared prefix.
            cluster: As for `score`, but its workers return only histograms and candidates.

        Returns:
            [quantiles, probes] in float32, or [probes] for one level.

        Raises:
            InvalidInputError: A shape or a level is invalid, a weight is not finite, a score is NaN, only last tokens
                are stored, or a row is unfinished.

        Example:
            store.score_quantiles(torch.randn(4, store.width), layer=1, quantiles=[0.5, 0.99])
        """
        scorer, parts = self._prepare_scan(weights, bias, layer, hook_point, rows, device)
        return as_tensor(scan_quantiles(scorer, parts, quantiles, None, own, cluster))

    def top_tokens(
        self,
        weights: Any,
        bias: Any = None,
        *,
        layer: int | str,
        hook_point: str = RESIDUAL,
        k: int = 20,
        context_tokens: int = 16,
        rows: RowSelector = None,
        own: bool = False,
        cluster: Cluster | None = None,
        device: str | torch.device = "auto",
    ) -> pa.Table:
        """Find the tokens that each probe scores highest, without holding the scores.

        A token that begins several rows alike, with all the tokens before it, is listed once.

        Args:
            weights, bias, layer, hook_point, rows, own, cluster, device: As for `score_quantiles`.
            k: The number of tokens for each probe.
            context_tokens: The number of preceding tokens in each `context`, which ends with the token itself.

        Returns:
            The columns probe, row, position, score, token and context, sorted by probe, descending score, row and
            position. A position counts from the start of the row, with `own` too.

        Raises:
            InvalidInputError: `k` is below 1 or `context_tokens` below 0, or as for `score_quantiles`.

        Example:
            store.top_tokens(torch.randn(4, store.width), layer=1, k=5).to_pylist()
        """
        scorer, parts = self._prepare_scan(weights, bias, layer, hook_point, rows, device)
        top = TopTokens(k, len(scorer.weights), context_tokens)
        scan_top_scores(scorer, parts, top.top_scores, own, cluster)
        return top.build_table(self._catalog)

    def scan_scores(
        self,
        weights: Any,
        bias: Any = None,
        *,
        layer: int | str,
        hook_point: str = RESIDUAL,
        quantiles: float | Sequence[float | str],
        k: int = 20,
        context_tokens: int = 16,
        rows: RowSelector = None,
        own: bool = False,
        cluster: Cluster | None = None,
        device: str | torch.device = "auto",
    ) -> ScoreScan:
        """Compute `score_quantiles` and `top_tokens` in one scan. It takes the arguments and raises the errors of both.

        Returns:
            The named tuple (quantiles, top_tokens).

        Example:
            quantiles, top_tokens = store.scan_scores(torch.randn(4, store.width), layer=1, quantiles=[0.99], k=5)
        """
        scorer, parts = self._prepare_scan(weights, bias, layer, hook_point, rows, device)
        top = TopTokens(k, len(scorer.weights), context_tokens)
        scores = scan_quantiles(scorer, parts, quantiles, top.top_scores, own, cluster)
        return ScoreScan(as_tensor(scores), top.build_table(self._catalog))

    def _prepare_scan(
        self, weights: Any, bias: Any, layer: int | str, hook_point: str, rows: RowSelector, device: str | torch.device
    ) -> tuple[PartScorer, list[PartRows]]:
        scorer = self._create_scorer(ACTIVATIONS_ARRAY, hook_point, layer, weights, bias, device)
        scorer.validate_for_scan()
        return scorer, select_part_rows(self._catalog, rows)

    def _create_scorer(
        self, kind: str, hook_point: str, layer: int | str, weights: Any, bias: Any, device: str | torch.device
    ) -> PartScorer:
        array_name, layer_index = self._get_array_name(kind, hook_point), self._get_layer_index(layer)
        return PartScorer.from_probes(array_name, layer_index, self.widths[hook_point], weights, bias, device)

    def _get_array_name(self, kind: str, hook_point: str) -> str:
        """Raise unless the store has this kind of array for `hook_point`."""
        if hook_point not in self.settings.hook_points:
            raise InvalidInputError(
                f"hook_point {hook_point!r} is not stored: {self.location} has {', '.join(self.settings.hook_points)}"
            )
        if kind == ACTIVATIONS_ARRAY and self.settings.tokens != "all":
            raise InvalidInputError(f"{self.location} holds only last tokens: harvest with tokens='all' for the others")
        return format_array_name(kind, hook_point)

    def _get_layer_index(self, layer: int | str) -> int:
        resolved_layer: Layer = resolve_layer(layer, self.model.layer_count)
        if resolved_layer not in self.layers:
            stored_layers = ", ".join(map(str, self.layers))
            raise InvalidInputError(f"layer {resolved_layer} is not stored: the store has {stored_layers}")
        return self.layers.index(resolved_layer)

    def _get_layer_indices(self, layer: Any) -> list[int]:
        return list(map(self._get_layer_index, layer if _is_layer_list(layer) else [layer]))

    def _select_parts(self, rows: RowSelector) -> list[PartSelection]:
        return select_parts(self._catalog, resolve_rows(rows, len(self)))

    def _get_row_index(self, rows: RowSelector, selection: PartSelection, selection_index: np.integer) -> int:
        return resolve_rows(rows, len(self))[selection.output_indices[selection_index]]

    def _locate_row(self, row: int, suffix_only: bool) -> tuple[PartSelection, TokenIndex, np.ndarray]:
        (selection,) = self._select_parts([operator.index(row)])
        index = TokenIndex.from_manifest(selection.manifest)
        return selection, index, index.locate_row(selection.local_indices[0], suffix_only)

    def _read_annotations(self, row: int, suffix_only: bool) -> np.ndarray:
        selection, index, token_indices = self._locate_row(row, suffix_only)
        annotations = TokenAnnotations.from_manifest(selection.manifest)
        return annotations.get_row(index, selection.local_indices[0])[-len(token_indices) :]

    def _gather_rows(
        self,
        layer: LayerSelector,
        rows: RowSelector,
        hook_point: str,
        read_part: Callable[[PartSelection, int], np.ndarray],
        dtype: np.dtype | None = None,
    ) -> torch.Tensor:
        layer_indices, selections = self._get_layer_indices(layer), self._select_parts(rows)
        shape = len(layer_indices), count_selected_rows(selections), self.widths[hook_point]
        result = np.empty(shape, dtype or self.settings.float_dtype.replace("bfloat16", "uint16"))

        def copy_part(selection: PartSelection) -> None:
            for layer_result, layer_index in zip(result, layer_indices, strict=True):
                layer_result[selection.output_indices] = read_part(selection, layer_index)

        part_bytes = len(layer_indices) * estimate_layer_bytes(
            selections, format_array_name(LAST_TOKEN_ARRAY, hook_point)
        )
        map_in_threads(self._catalog.storage, copy_part, selections, part_bytes)
        return as_tensor(result if _is_layer_list(layer) else result[0])


def _is_layer_list(layer: LayerSelector) -> bool:
    return isinstance(layer, Iterable) and not isinstance(layer, str)


def build_store(catalog: Catalog) -> Store:
    """Warn if the store is unfinished."""
    if not catalog.is_finished:
        missing_parts = f"{len(catalog.missing_parts)} of {len(catalog.parts)} parts"
        missing = "the plan of some rows" if catalog.is_row_group_missing else missing_parts
        if catalog.has_unread_input:
            missing = f"the rest of its input{f', and {missing}' if catalog.missing_part_numbers else ''}"
        warnings.warn(
            f"{catalog.storage.location} is unfinished: it lacks {missing}; run the harvest again", stacklevel=3
        )
    return Store(catalog)
