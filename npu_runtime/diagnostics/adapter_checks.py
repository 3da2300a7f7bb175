"""What `plan` and `selftest` find out about an engine's LoRA adapters."""

from typing import TYPE_CHECKING

from npu_runtime.checkpoint.adapter_files import AdapterFiles
from npu_runtime.config import EngineConfig, local_folder
from npu_runtime.errors import ConfigError, NpuError
from npu_runtime.layers.projection import LoraTargets
from npu_runtime.sampling.params import SamplingParams

if TYPE_CHECKING:
    from npu_runtime.diagnostics.engine_checks import Subject


def describe_adapters(config: EngineConfig, targets: LoraTargets) -> dict[str, str]:
    """Says whether each adapter fits the model, by its config and the header of its weights."""
    folders = config.adapter_folders
    shapes = targets.module_shapes()

    def describe(name: str) -> str:
        listed = (config.lora_modules or {}).get(name)
        try:
            folder = local_folder(listed, "adapter") if listed else folders.find(name)
            if folder is None:
                return "not checked, since it is not on this host"
            return f"rank {AdapterFiles(folder, shapes, targets.max_rank).rank}"
        except ConfigError as error:
            return f"cannot be used: {error}"

    return {f"adapter {name}": describe(name) for name in folders.names()}


def try_adapters(llm: "Subject") -> tuple[list[str], list[str]]:
    """Generates with each adapter. Returns the names of those that answer, and the errors of the others."""
    assert llm.engine.adapters
    usable = []
    faults = []
    for name in llm.engine.adapters.folders.names():
        params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, lora_name=name)
        try:
            llm.generate([[0]], params, use_tqdm=False)
        except NpuError as error:
            faults.append(f"{name}: {error}")
        else:
            usable.append(name)
    return usable, faults
