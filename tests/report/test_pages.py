import os
import shutil
import subprocess

import pytest

import probestore as ps
from testing.tiny_runs import build_tiny_recipe, generate_tiny_rows


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_browser_renders_row_markup_as_text(tiny_model_directory, tmp_path):
    markup = "<img src=x onerror=document.title=1></pre><b>"
    rows = [row | {"text": markup * (row["id"] % 2) + row["text"]} for row in generate_tiny_rows(900)]
    results = ps.run(build_tiny_recipe(), rows, tiny_model_directory, tmp_path / "out", target=0.7)
    assert any(markup in rows[mistake["row"]]["text"] for mistake in results["mistakes"])
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    flags = ["--headless", "--disable-gpu", "--no-first-run", *offline_flags, "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    report_dom, examples_dom = (
        subprocess.check_output(["chromium", *flags, "--dump-dom", (tmp_path / "out" / name).as_uri()], text=True)
        for name in ("report.html", "examples.html")
    )
    assert "<title>tiny: probestore</title>" in report_dom and "img src=x" not in report_dom
    assert "<title>tiny, examples: probestore</title>" in examples_dom
    assert "&lt;img src=x" in examples_dom and "<img" not in examples_dom
    assert report_dom.count("<svg") == len(list((tmp_path / "out/analysis").glob("*.svg"))) == 4
