"""The `npu` backend for Triton Inference Server: requests in, engine outputs out."""

import logging
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from npu_runtime.config import read_config
from npu_runtime.errors import ConfigError
from npu_runtime.platforms import postpone_device_imports
from npu_runtime.triton import contract
from npu_runtime.triton.lifeline import Lifeline
from npu_runtime.triton.placement import place_instance
from npu_runtime.triton.stub_process import restore_environment


class TritonPythonModel:
    @classmethod
    def auto_complete_config(cls, model_config: Any) -> Any:
        contract.complete_config(model_config)
        return model_config

    def initialize(self, args: dict[str, str]) -> None:
        restore_environment()
        postpone_device_imports()
        # Imported here: Triton completes the config in a process of its own, which has no use for torch.
        from npu_runtime.engine.engine import Engine
        from npu_runtime.triton.service import Service

        self._lifeline = Lifeline()
        _log_to_stderr(args["model_name"])
        try:
            config = read_config(Path(pb_utils.get_model_dir()).resolve() / "model.json")
            engine = Engine(place_instance(config, args))
        except Exception as cause:
            # A path in the message may hold escaped bytes, which Triton cannot take.
            message = str(cause).encode(errors="surrogateescape").decode(errors="replace")
            self._lifeline.report("failed", f"model {args['model_name']!r} failed to load: {message}")
            if isinstance(cause, ConfigError):
                raise pb_utils.TritonModelException(message) from None
            raise
        self._service = Service(engine, {"model": args["model_name"], "version": args["model_version"]})
        self._lifeline.on_stop(self._service.drain)
        self._lifeline.report("loaded", args["model_name"])

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._service.accept(request)

    def is_ready(self) -> bool:
        """Only recent releases of Triton ask."""
        return self._service.is_ready

    def finalize(self) -> None:
        # Triton also calls this after `initialize` has failed.
        if hasattr(self, "_service"):
            self._service.close()
            self._lifeline.report("unloaded")


def _log_to_stderr(model_name: str) -> None:
    # Triton's own logger would be one more call into the server, and from the engine's thread.
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(model)s] %(message)s", defaults={"model": model_name}))
    logger = logging.getLogger("npu_runtime")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
