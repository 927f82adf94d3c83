"""Connecting to a Ray cluster, or starting a local one."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from urllib.parse import urlsplit

import ray

from probestore.cluster.dispatcher import format_error
from probestore.cluster.process_isolation import isolate_ray_processes
from probestore.cluster.ray_internals import disable_uv_upload, force_loopback
from probestore.errors import ClusterError, InvalidInputError

CONNECT_TIMEOUT_SECONDS = 10
VARIABLES_SET_BY_RAY = ("PYTHONBREAKPOINT", "RAY_USAGE_STATS_ENABLED")


@contextmanager
def start_local_ray(**options: Any) -> Iterator[None]:
    """Run a Ray on loopback for the duration of the block."""
    with isolate_ray_processes(), ExitStack() as stack:
        with force_loopback():
            stack.enter_context(_open_session("local", **{"include_dashboard": False, **options}))
        yield


@contextmanager
def connect_to_ray(address: str | None) -> Iterator[None]:
    """Connect to an existing cluster. A connection that this process already has is left open."""
    if ray.is_initialized():
        current_address = ray.get_runtime_context().gcs_address
        if address not in (None, "auto") and _parse_endpoint(address) != _parse_endpoint(current_address):
            raise ClusterError(
                f"cannot join {address}: this process is already connected to the Ray at {current_address}"
            )
        yield
        return
    if address in (None, "auto"):
        address = os.environ.get("RAY_ADDRESS") or "auto"
    with ExitStack() as stack:
        with (
            force_loopback()
            if address != "auto" and _resolve_reachable_address(address).startswith("127.")
            else nullcontext()
        ):
            stack.enter_context(_open_session(address))
        yield


def _parse_endpoint(address: str) -> tuple[str, int]:
    try:
        url = urlsplit(f"//{address}")
        if url.hostname and url.port and not url.path:
            return url.hostname.replace("localhost", "127.0.0.1"), url.port
    except ValueError:
        pass
    raise InvalidInputError(
        f"address must be HOST:PORT or auto, not {address!r}: from outside the cluster, use `ray job submit`"
    )


def _resolve_reachable_address(address: str) -> str:
    """Return the IP address that accepts a connection. Ray itself would retry an unreachable one for minutes."""
    try:
        with socket.create_connection(_parse_endpoint(address), CONNECT_TIMEOUT_SECONDS) as connection:
            return str(connection.getpeername()[0])
    except OSError as error:
        raise ClusterError(f"no Ray answers at {address}: {error.strerror or error}") from None


@contextmanager
def _open_session(address: str, **options: Any) -> Iterator[None]:
    with ExitStack() as stack:
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        if sigterm_handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, sigterm_handler)  # ray.init never restores it
        stack.callback(ray.shutdown, wait_for_processes=True)
        original_variables = {name: os.environ[name] for name in VARIABLES_SET_BY_RAY if name in os.environ}
        try:
            with disable_uv_upload():
                ray.init(address, logging_level=logging.ERROR, **options)
        except Exception as error:
            action = "start Ray" if address == "local" else f"join the Ray at {address}"
            raise ClusterError(f"cannot {action}: {format_error(error)}") from error
        finally:
            for name in VARIABLES_SET_BY_RAY:
                os.environ.pop(name, None)
            os.environ.update(original_variables)
        yield
