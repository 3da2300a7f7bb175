"""What this machine has, and whether it fits together."""

import importlib.metadata
import platform as host

import psutil
import torch

from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError
from npu_runtime.platforms.operators import OPERATOR_NAMES
from npu_runtime.platforms.platform import Survey
from npu_runtime.platforms.registry import create_platform, survey_software
from npu_runtime.runner.operator_sizes import TYPICAL_MODEL
from npu_runtime.serving.installation import Host
from npu_runtime.version import VERSION


def examine(config: EngineConfig) -> Survey:
    """Loads no model. A missing embedded server is no problem, since another Triton will do."""
    memory = psutil.virtual_memory()
    facts = {
        "triton-npu": VERSION,
        "system": f"{host.platform()}, Python {host.python_version()}",
        "host memory": f"{memory.available / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free",
        "torch": str(torch.__version__),
        "transformers": importlib.metadata.version("transformers"),
        "embedded Triton": _describe_server(),
    }
    software, problems = survey_software()
    facts |= software
    try:
        platform = create_platform(config.on_device(0), TYPICAL_MODEL)
        with platform.activate():
            facts |= {"platform": platform.describe(), **platform.survey()}
    except (ConfigError, RuntimeError) as error:
        return Survey(facts, [*(problem for problem in problems if problem not in str(error)), str(error)])
    facts["graphs"] = "on" if platform.traits.captures_graphs else "off"
    facts |= {
        f"operator {name}": ", ".join(platform.ops.calls.get(name, ["PyTorch"])) for name in OPERATOR_NAMES
    }
    return Survey(facts, problems)


def format_survey(survey: Survey) -> str:
    width = max(map(len, survey.facts))
    lines = [f"{name:{width}}  {value}" for name, value in survey.facts.items()]
    return "\n".join(
        [*lines, "", *([f"Problem: {each}" for each in survey.problems] or ["No problems found."])]
    )


def _describe_server() -> str:
    if lacks := Host.inspect().problems():
        return "cannot run; it needs " + "; and ".join(lacks)
    return f"from nvidia-pytriton {importlib.metadata.version('nvidia-pytriton')}"
