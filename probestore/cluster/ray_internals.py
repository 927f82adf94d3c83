"""Every use of Ray's private API. It can change in any release, so pyproject.toml bounds Ray to the tested versions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from ray._private import ray_constants, services, state


def list_available_resources() -> list[dict[str, float]]:
    """Return each node's unreserved resources."""
    return list(state.available_resources_per_node().values())


def get_actor_node_id(actor: Any) -> str | None:
    """Read from Ray's actor table, which outlives the actor."""
    return state.actors(actor._actor_id.hex()).get("Address", {}).get("NodeID")


def force_loopback() -> AbstractContextManager[None]:
    """Set Ray's single-machine mode in this process, which has already read the environment variable for it."""
    return _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def disable_uv_upload() -> AbstractContextManager[None]:
    """Under `uv run`, `ray.init` would upload the working directory, with any store in it, to every node."""
    return _override_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def wrap_process_launcher(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have Ray start its processes through `wrapper(launch, command, **popen_options)`."""
    return _override_attribute(services, "ConsolePopen", partial(wrapper, services.ConsolePopen))


@contextmanager
def _override_attribute(module: Any, name: str, value: Any) -> Iterator[None]:
    original_value = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original_value)
