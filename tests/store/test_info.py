"""`probestore info` on a run and on a guard."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import probestore as ps

FORMAT_1_RUN = Path(__file__).parents[1] / "compatibility" / "format1" / "run"


def test_info_describes_run_and_guard(cli, tiny_run):
    summary = json.loads(cli("info", tiny_run, "--json")[1])
    guard = ps.Guard.load(tiny_run / "guard").saved
    assert summary["store"] == ps.open(tiny_run / "store.zarr").get_summary()
    assert summary["guard"] == json.loads(cli("info", tiny_run / "guard", "--json")[1])
    assert summary["guard"]["certificate"]["threshold"] == guard.certificate.threshold
    assert summary["guard"]["probes"] == [{"layer": guard.exit_heads[0].layer, "after": 0}]
    assert sum(summary["results"]["rows"].values()) == 1200
    assert cli("info", tiny_run / "guard")[1] in cli("info", tiny_run)[1]


def test_info_on_format_1_run_imports_no_torch():
    script = (
        "import sys; from probestore.cli.store_commands import info; info(sys.argv[1]); print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, FORMAT_1_RUN], text=True)
    for expected in ("coverage 84.6%", "consistency 0.93 at confidence 0.9", "114 counted, 4 errors", "\nFalse\n"):
        assert expected in output


@pytest.mark.parametrize("contents", ["{", "{}", "[]"])
def test_info_reports_unfinished_run_and_damaged_guard(cli, tmp_path, contents):
    shutil.copytree(FORMAT_1_RUN / "guard", tmp_path / "guard")
    assert "unfinished" in cli("info", tmp_path)[1]
    (tmp_path / "guard" / "guard.json").write_text(contents)
    exit_code, _, stderr = cli("info", tmp_path)
    assert exit_code == 1 and "guard.json is damaged" in stderr
