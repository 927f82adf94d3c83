"""Keep the processes of a private Ray on loopback, and end them when the driver ends, for any reason.

By default a local Ray listens on every interface, opens a socket towards a public address to learn its own, and
asks cloud metadata services what it runs on. Its switch for single-machine use stops the first two. The last is
skipped only if a cluster file exists in HOME, so Ray's processes get a HOME that holds an empty one, and workers
restore HOME before they run anything.

Ray's agents also outlive a killed driver by a minute, and an interrupted start leaves its servers running. So they
all join one process group, led by a shell that kills the group when its pipe from the driver closes.
"""

import os
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probestore.cluster.ray_internals import wrap_process_launcher

REAL_HOME_VARIABLE = "PROBESTORE_REAL_HOME"
_GROUP_LEADER_SCRIPT = 'trap "" HUP; read _; rm -rf "$0"; kill -s KILL 0'


@contextmanager
def isolate_ray_processes() -> Iterator[None]:
    """Isolate the processes that Ray launches inside the block. The caller's own environment is not touched."""
    home_directory = tempfile.mkdtemp(prefix="probestore-ray-")
    Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}\n")
    with subprocess.Popen(
        ["sh", "-c", _GROUP_LEADER_SCRIPT, home_directory], stdin=subprocess.PIPE, process_group=0
    ) as group_leader:

        def launch_isolated(launch: Any, command: list[str], env: dict[str, str], **options: Any) -> Any:
            return launch(
                command, env=env | _build_environment(home_directory), process_group=group_leader.pid, **options
            )

        try:
            with wrap_process_launcher(launch_isolated):
                yield
        finally:
            group_leader.communicate(b"\n")  # a line, since a forked child of the caller may hold the pipe open


def _build_environment(home_directory: str) -> dict[str, str]:
    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "HOME": home_directory,
        REAL_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "RAY_worker_niceness": "0",  # Ray's default of 15 lets any other program starve the work
        # Only a dashboard would read these two, and they are a fifth of Ray's cost for each item.
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
    }
    token_path = Path.home() / ".ray" / "auth_token"
    if token_path.exists() and not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        environment["RAY_AUTH_TOKEN_PATH"] = str(token_path)
    return environment
