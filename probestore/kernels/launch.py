"""Running a compiled kernel where its first argument is: on CPU threads, or on that device's current stream."""

import sys
from collections.abc import Callable
from typing import Any

from probestore.kernels.arrays import is_on_gpu, to_dlpack
from probestore.kernels.runtime import get_thread_count


def launch(kernel: Callable[..., bool], *arguments: Any, threads: int | None = None) -> None:
    """A kernel checks its arguments, then returns False if this build cannot run it on their device."""
    if not is_on_gpu(arguments[0]):
        kernel(*map(to_dlpack, arguments), get_thread_count(threads), 0)
    elif not launch_on_stream(kernel, arguments, 1):
        from probestore.kernels import torch_ops

        getattr(torch_ops, kernel.__name__)(*arguments)


def launch_on_stream(kernel: Callable[..., Any], arrays: tuple[Any, ...], *others: Any) -> Any:
    """Calls `kernel(*arrays, *others, stream)` on the device of the first array."""
    cuda = sys.modules["torch"].cuda
    with cuda.device(arrays[0].device):
        return kernel(*map(to_dlpack, arrays), *others, cuda.current_stream().cuda_stream)
