"""The engine's settings: model.json as one typed, validated object. See docs/configuration.md."""

from npu_runtime.config.compilation import CompilationConfig
from npu_runtime.config.engine import EngineConfig
from npu_runtime.config.files import config_for, read_config, with_absolute_paths, with_overrides
from npu_runtime.config.paths import local_folder, system_path
from npu_runtime.config.speculation import AUTO, MAX_DEPTH, METHODS, Drafting, KnownHead, SpeculativeConfig

__all__ = [
    "AUTO",
    "MAX_DEPTH",
    "METHODS",
    "CompilationConfig",
    "Drafting",
    "EngineConfig",
    "KnownHead",
    "SpeculativeConfig",
    "config_for",
    "local_folder",
    "read_config",
    "system_path",
    "with_absolute_paths",
    "with_overrides",
]
