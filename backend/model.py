"""The `npu` backend for Triton Inference Server: requests in, engine outputs out."""

import faulthandler
import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton_python_backend_utils as pb_utils

from npu_runtime.config import read_config
from npu_runtime.errors import ConfigError
from npu_runtime.garbage import collector_paused
from npu_runtime.platforms import postpone_device_imports
from npu_runtime.triton import contract
from npu_runtime.triton.lifeline import Lifeline
from npu_runtime.triton.loaded import EngineRecord, backend_folder
from npu_runtime.triton.placement import count_instances, place_instance
from npu_runtime.triton.steps import EnsembleStep, step_of, wants_metrics
from npu_runtime.triton.stub_process import restore_environment

if TYPE_CHECKING:
    from npu_runtime.triton.service import Service


class TritonPythonModel:
    """An engine, or one of the steps around it in an ensemble."""

    _model: "Service | EnsembleStep | None" = None

    @classmethod
    def auto_complete_config(cls, model_config: Any) -> Any:
        step = step_of(model_config.as_dict())
        complete = step.interface.complete if step else contract.complete_config
        complete(model_config)
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        restore_environment()
        postpone_device_imports()
        # A crash in a library then leaves the Python stack in the log.
        faulthandler.enable()
        _log_to_stderr(args["model_name"])
        self._cleanup = ExitStack()
        self._lifeline = Lifeline(args["model_name"])
        config = json.loads(args["model_config"])
        step, folder = step_of(config), Path(pb_utils.get_model_dir())
        try:
            if step:
                self._model = step(config, folder.parents[1], args["model_version"])
                self._lifeline.on_stop(self._model.drain)
            else:
                self._model = self._start_engine(args, config, folder.resolve())
            self._cleanup.callback(self._model.close)
        except Exception as cause:
            self._cleanup.close()
            # A path in the message may hold escaped bytes, which Triton cannot take.
            message = str(cause).encode(errors="surrogateescape").decode(errors="replace")
            self._lifeline.report("failed", f"model {args['model_name']!r} failed to load: {message}")
            if isinstance(cause, ConfigError):
                raise pb_utils.TritonModelException(message) from None
            raise

    def execute(self, requests: list[Any]) -> list[Any] | None:
        assert self._model
        return self._model.execute(requests)

    def is_ready(self) -> bool:
        """Only recent releases of Triton ask."""
        return self._model is not None and self._model.is_ready

    def finalize(self) -> None:
        # Triton also calls this after `initialize` has failed.
        if self._model:
            self._cleanup.close()
            self._lifeline.report("unloaded")

    def _start_engine(self, args: dict[str, str], config: dict[str, Any], folder: Path) -> "Service":
        name = args["model_name"]
        version = args["model_version"]
        record = EngineRecord(backend_folder(), name, int(version), count_instances(config))
        self._cleanup.callback(record.close)
        # Imported here: the other steps, and the process that completes the config, have no use for torch.
        with collector_paused():
            from npu_runtime.triton.service import Service

        settings = place_instance(read_config(folder / "model.json"), args)
        has_metrics = wants_metrics(config, settings)
        return Service(
            settings, name, version, has_metrics, record, self._lifeline, contract.is_decoupled(config)
        )


def _log_to_stderr(model_name: str) -> None:
    # Triton's own logger would be one more call into the server, and from the engine's thread.
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(model)s] %(message)s", defaults={"model": model_name}))
    logger = logging.getLogger("npu_runtime")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
