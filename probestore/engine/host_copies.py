"""Copies states out of a forward pass without making the host wait, and checks them on their device."""

import torch


class StateCopier:
    """From a GPU, states reach pinned memory on a side stream, under the next layers."""

    def __init__(self) -> None:
        self._extremes: dict[torch.device, list[torch.Tensor]] = {}  # the least and greatest value of each copy
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def copy(self, states: torch.Tensor, target: torch.Tensor) -> None:
        if states.is_cpu or not target.is_cpu:
            self.record_extremes(target.copy_(states, non_blocking=not target.is_cpu))
            return
        states = states.to(target.dtype, copy=True)  # A later block may change the residual stream in place.
        if states.device not in self._streams:
            self._streams[states.device] = torch.cuda.Stream(states.device)
        stream = self._streams[states.device]
        stream.wait_stream(torch.cuda.current_stream(states.device))
        with torch.cuda.stream(stream):
            self.record_extremes(states)
            target.copy_(states, non_blocking=True)
        states.record_stream(stream)

    def record_extremes(self, states: torch.Tensor) -> None:
        self._extremes.setdefault(states.device, []).extend(states.aminmax())

    def synchronize(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()

    def are_all_finite(self) -> bool:
        self.synchronize()
        return all(torch.stack(extremes).isfinite().all() for extremes in self._extremes.values())
