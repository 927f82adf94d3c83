"""Leases, for mutual exclusion between a repair and writers. Writers do not exclude each other.

A lease is a small file in the store's root, so it works across machines and on S3. Its holder writes it and then lists
the others: of two holders that start together, at least one sees the other.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import psutil

from probestore.errors import TransientStorageError
from probestore.store.format import Lease
from probestore.store.manifests import is_attempt_file
from probestore.store.storage import Storage, translate_storage_errors

type Role = Literal["writer", "repair"]

LEASE_SECONDS = 300  # also bounds the clock skew between machines that is tolerated
RENEWAL_SECONDS = 30


@contextmanager
def hold_lease(storage: Storage, role: Role) -> Iterator[None]:
    """Raise TransientStorageError if a conflicting lease is active."""
    key = f"{secrets.token_hex(8)}-{role}"
    holder = _get_host_id(), os.getpid(), psutil.Process().create_time()
    released = threading.Event()

    def write_lease() -> None:
        storage.replace(key, json.dumps(Lease(*holder, time.time() + LEASE_SECONDS).to_json()).encode())

    def renew_until_released() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with suppress(OSError):
                write_lease()

    renewer = threading.Thread(target=renew_until_released, name="probestore-lease", daemon=True)
    try:
        with translate_storage_errors(storage, "write to"):
            write_lease()
            for other_key, lease in read_active_leases(storage, storage.list_names([""])[0]).items():
                if other_key != key and (role == "repair" or other_key.endswith("-repair")):
                    raise TransientStorageError(_format_conflict(storage, other_key, lease))
        renewer.start()
        yield
    finally:
        released.set()
        if renewer.is_alive():
            renewer.join()
        with suppress(OSError):
            storage.delete(key)


def read_active_leases(storage: Storage, names: list[str]) -> dict[str, Lease]:
    """The leases among `names`, the root's listing, whose holders may still be running."""
    keys = [name for name in names if is_attempt_file(name) and name.endswith(("-writer", "-repair"))]
    leases = {}
    for key, data in zip(keys, storage.read_files(keys), strict=True):
        # A lease is written atomically, so one that cannot be parsed was left by a machine that crashed.
        with suppress(ValueError, KeyError, TypeError):
            if data is not None and _is_active(lease := Lease.from_json(json.loads(data))):
                leases[key] = lease
    return leases


def _is_active(lease: Lease) -> bool:
    is_current = time.time() < lease.expiry_time
    if lease.host_id != _get_host_id():
        return is_current
    try:
        process = psutil.Process(lease.process_id)
        # A suspended holder does not renew its lease, and a process id can be reused.
        is_holder = is_current or process.create_time() == lease.process_start_time
        return is_holder and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return is_current


def _get_host_id() -> str:
    """Equal only where process ids mean the same: containers can share a host name, and machines a default one."""
    pid_namespace = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return f"{socket.gethostname()} {pid_namespace} {psutil.boot_time():.0f}"


def _format_conflict(storage: Storage, key: str, lease: Lease) -> str:
    activity = "repair" if key.endswith("-repair") else "harvest"
    message = (
        f"{storage.location} is in use by a {activity} (process {lease.process_id} on {lease.host_id.split()[0]}), "
        "and is left as it is: run this again when that has ended"
    )
    if lease.host_id != _get_host_id():
        message += f"; if it was killed, its lease expires in {lease.expiry_time - time.time():.0f} seconds"
    return message
