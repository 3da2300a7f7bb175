"""Loads the kind of engine that a checkpoint and the settings call for."""

from typing import TYPE_CHECKING

from npu_runtime.checkpoint.download import checkpoint_folder
from npu_runtime.checkpoint.task import choose_task
from npu_runtime.config import EngineConfig
from npu_runtime.engine.engine import Engine

if TYPE_CHECKING:
    from npu_runtime.pooling.engine import PoolingEngine


def load_engine(config: EngineConfig) -> "Engine | PoolingEngine":
    folder = checkpoint_folder(config)
    task = choose_task(config, folder)
    if task == "generate":
        return Engine(config, folder=folder)
    # Imported here, since a model that generates has no use for it.
    from npu_runtime.pooling.engine import PoolingEngine

    return PoolingEngine(config, folder, task)
