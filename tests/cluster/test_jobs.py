"""The files in jobs/. Only `ray job submit` can really run without a cluster; the others are checked for form."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

import probestore as ps
from testing.ray_nodes import start_loopback_nodes

JOBS_DIRECTORY = Path(__file__).parents[2] / "jobs"
EXECUTABLE_PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


def test_cluster_config_matches_ray_schema():
    config = prepare_config(yaml.safe_load((JOBS_DIRECTORY / "a40x8.yaml").read_text()))
    validate_config(config)
    assert config["provider"]["type"] == "local"


@pytest.mark.parametrize(
    ("nodes", "added_arguments"),
    [(1, "--gpus-per-worker 4"), (3, "--address first:20007 --gpus-per-worker 4 --workers 6")],
)
def test_slurm_script_forwards_arguments(tmp_path, nodes, added_arguments):
    for name, body in {"probestore": 'printf "%s\\n" "$@"', "srun": ":", "ray": ":"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NUM_NODES": nodes, "JOB_ID": 7, "CPUS_PER_TASK": 32, "GPUS_ON_NODE": 8}
    environment = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    environment |= {"SLURMD_NODENAME": "first", "GPUS_PER_WORKER": "4", "PATH": f"{tmp_path}:/usr/bin:/bin"}
    arguments = ["harvest", "--template", "Review: {{ text }}"]
    output = subprocess.check_output(["bash", JOBS_DIRECTORY / "slurm.sbatch", *arguments], env=environment, text=True)
    assert output.splitlines() == arguments + added_arguments.split()


@pytest.mark.slow
def test_submitted_jobs_harvest_on_the_cluster(tiny_model_directory, tmp_path, monkeypatch):
    pytest.importorskip("aiohttp", reason="needs ray[default]")
    monkeypatch.setenv("PATH", EXECUTABLE_PATH)
    rows = tmp_path / "rows.txt"
    rows.write_text("one\ntwo\nthree\n")
    with (
        start_loopback_nodes(num_cpus=1, include_dashboard=True, dashboard_host="127.0.0.1") as nodes,
        nodes.add_node(),
    ):
        dashboard = f"http://{ray._private.worker._global_node.webui_url}"
        submit = ["ray", "job", "submit", "--address", dashboard]
        script = ["python", "harvest.py", rows, tmp_path / "stores", tiny_model_directory]
        subprocess.run([*submit, "--working-dir", JOBS_DIRECTORY, "--", *script, "--accelerator", "A40"], check=True)
        command = ["probestore", "harvest", rows, "--model", tiny_model_directory, "--out", tmp_path / "store"]
        subprocess.run([*submit, "--", *command, "--template", "Say {{ text }}", "--address", "auto"], check=True)
    (store_path,) = (tmp_path / "stores").iterdir()
    assert ps.open(store_path).last(-1).shape == (3, 32)
    assert ps.open(tmp_path / "store").records["prompt"].to_pylist() == ["Say one", "Say two", "Say three"]
