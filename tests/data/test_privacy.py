"""Output files contain no other player's name, unless the user requests it."""

import tomllib

import numpy as np
import polars as pl
import pytest
from bandits import simulate_bandit

import playalike
from playalike.data.style_template import draft_style

PLAYER_NAMES = ["crimson", "indigo", "saffron"]


@pytest.mark.parametrize("column", ["opponent", "facing"])
def test_output_files_omit_other_player_names(column, tmp_path, fast_config):
    names = np.random.default_rng(0).permuted(np.tile(PLAYER_NAMES, (3000, 1)), axis=1)
    logs = pl.DataFrame({"player": names[:, 0], column: names[:, 1]}).hstack(simulate_bandit(3000))
    (tmp_path / "style.toml").write_text(text := draft_style(logs).text)
    style = tomllib.loads(text) | {"where": {column: ["indigo"], "player": PLAYER_NAMES}}
    outcome = playalike.improve_from_logs(logs, style, "crimson", out=tmp_path / "agent")
    outcome.agent.export(tmp_path / "export.json")
    content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [name for name in PLAYER_NAMES if name.encode() in content] == ["crimson"]
    assert playalike.verify(tmp_path / "agent", logs).failures == ()
