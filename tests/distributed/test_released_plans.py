"""`triton-npu plan --devices auto` on the A3, for each config in the folder that RELEASED_CONFIGS names."""

import json
import os
import shutil
from pathlib import Path

import pytest

from npu_runtime import ConfigError
from npu_runtime.checkpoint.model_types import MODEL_TYPES
from npu_runtime.cli.main import parse_command_line

_FOLDER = os.environ.get("RELEASED_CONFIGS")
CONFIGS = sorted(Path(_FOLDER).glob("*.json")) if _FOLDER else []
SERVED = [path for path in CONFIGS if json.loads(path.read_text())["model_type"] in MODEL_TYPES]
QUICK = ("openai--gpt-oss-20b",)

pytestmark = pytest.mark.skipif(not CONFIGS, reason="RELEASED_CONFIGS names no folder")


def run_plan(config, folder):
    shutil.copy(config, folder / "config.json")
    arguments = parse_command_line(
        ["plan", str(folder), "--platform", "ascend_a3", "--devices", "auto", "--check"]
    )
    arguments.run(arguments)


def test_the_share_that_is_served():
    assert (len(SERVED), len(CONFIGS)) == (41, 52)


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.full] * (path.stem not in QUICK))
        for path in SERVED
    ],
)
def test_a_served_model_gets_a_layout(config, tmp_path, capsys, caplog):
    run_plan(config, tmp_path)
    facts = dict(line.split("  ", 1) for line in capsys.readouterr().out.splitlines())
    assert int(facts["devices"]) >= 1
    longest = facts["tokens that fit"].rpartition("a request may have ")[2]
    assert int(longest.replace(",", "")) >= 32768
    assert "config.json" not in caplog.text


def test_each_other_model_is_refused_in_one_line(tmp_path):
    for config in set(CONFIGS) - set(SERVED):
        with pytest.raises(ConfigError, match=r"model type '\w+' is not supported") as refusal:
            run_plan(config, tmp_path)
        assert "\n" not in str(refusal.value)
