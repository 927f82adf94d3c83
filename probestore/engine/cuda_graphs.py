"""Decode steps as CUDA graphs. Launching a large model's kernels from Python takes longer than running them."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from probestore.engine.attention.interface import UnsupportedModelError
from probestore.models.devices import copy_to_device

log = logging.getLogger("probestore")

Outputs = dict[Any, torch.Tensor]
_MAX_GRAPH_COUNT = 64
_EAGER_STEP_COUNT = 2  # A shape is captured only once it has repeated, since a capture costs several steps.


def get_padded_batch_size(count: int) -> int:
    """Small batches are bound by reading the weights, so that padding them costs little."""
    return next(size for size in (1, 8, 32, -(-count // 64) * 64) if size >= count)


class GraphRecorder:
    """The graphs of one recorder share their memory, so each replay overwrites the others' outputs."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, forward: Callable[[], Outputs]) -> tuple[Callable[[], None], Outputs, Outputs]:
        """The function that replays `forward`, the tensors that it writes, and the result of running it eagerly."""
        graph, current_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            expected = forward()  # This also creates the stream's cuBLAS workspace, outside the graph.
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = forward()
            finally:
                graph.capture_end()
        return graph.replay, outputs, expected

    @staticmethod
    @contextmanager
    def forbid_synchronization() -> Iterator[None]:
        """The setting is global, so it is used only while an engine loads."""
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@dataclass
class _Graph:
    inputs: torch.Tensor
    step_count: int = 0
    replay: Callable[[], None] | None = None
    outputs: Outputs | None = None


class DecodeGraphs:
    """One graph for each shape of step. Each is compared with eager execution when it is captured."""

    def __init__(self, device: torch.device) -> None:
        self.is_enabled, self._device, self._is_checked = True, device, False
        self._graphs: dict[Hashable, _Graph] = {}
        self._recorder = GraphRecorder(device)

    def clear(self) -> None:
        self._graphs.clear()
        self._recorder = GraphRecorder(self._device)

    def run(self, shape: Hashable, inputs: np.ndarray, forward: Callable[[torch.Tensor], Outputs]) -> Outputs:
        """`forward(inputs)` on the device. It may depend on `shape` and that tensor only. The result is temporary."""
        if (graph := self._graphs.get(shape)) is None:
            if len(self._graphs) == _MAX_GRAPH_COUNT:
                self.clear()
            graph = self._graphs[shape] = _Graph(torch.empty(len(inputs), dtype=torch.int64, device=self._device))
        graph.inputs.copy_(copy_to_device(inputs, self._device))
        graph.step_count += 1
        if graph.replay is not None and graph.outputs is not None:
            graph.replay()
            return graph.outputs
        if graph.step_count > _EAGER_STEP_COUNT or not self._is_checked:
            try:
                return self._capture(graph, lambda: forward(graph.inputs))
            except torch.OutOfMemoryError:
                self.clear()
                raise
            except Exception as error:  # Unknown model code can fail in any way under capture.
                self.is_enabled = False
                self._graphs.clear()
                log.warning("decoding runs without CUDA graphs, because %s", str(error).strip().partition("\n")[0])
        return forward(graph.inputs)

    def _capture(self, graph: _Graph, forward: Callable[[], Outputs]) -> Outputs:
        """Running a step again is harmless: it writes the same keys to the same slots."""
        if not self._is_checked:
            forward()
            with self._recorder.forbid_synchronization():
                forward()
            self._is_checked = True
        replay, outputs, expected = self._recorder.record(forward)
        replay()
        for name, tensor in outputs.items():
            difference = (tensor.float() - expected[name].float()).nan_to_num().norm()
            if (
                difference > 1e-2 * expected[name].float().nan_to_num().norm()
                or (tensor.isnan() != expected[name].isnan()).any()
            ):
                raise UnsupportedModelError("a replayed step differs from eager execution")
        graph.replay, graph.outputs = replay, outputs
        return outputs
