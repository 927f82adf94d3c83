import pytest

import probestore as ps
from testing.tiny_runs import build_tiny_recipe, generate_tiny_rows


@pytest.fixture(scope="session")
def alarm_directory(tiny_model_directory, tmp_path_factory):
    """A guard on chats that refuses class "x" of three. Its labels come from a column, so decoding cannot matter."""
    recipe = build_tiny_recipe(
        template=[{"role": "user", "content": "Repeat."}, {"role": "assistant", "content": "{{ text }}"}],
        behavior={"kind": "column", "column": "ending"},
        action={"kind": "abstain", "on": "x", "message": "Not this one."},
    )
    rows = [row | {"ending": row["text"][-1]} for row in generate_tiny_rows(600)]
    directory = tmp_path_factory.mktemp("alarm-run")
    ps.run(
        recipe, rows, tiny_model_directory, directory, target=0.8, workers=1, device="cpu", layers="0", tokens="last"
    )
    return directory / "guard"
