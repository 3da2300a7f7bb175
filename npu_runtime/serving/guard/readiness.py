"""What the guard knows of readiness and Triton does not."""

from npu_runtime.triton.loaded import LoadedEngines


class Readiness:
    def __init__(self, engines: LoadedEngines) -> None:
        self._engines = engines
        # Whether Triton has loaded its models for the first time, and all public ports are open.
        self.has_started = False

    def has_failed(self, model: str | None) -> bool:
        """Whether that engine is dead, or any engine if none is named. Triton 24.10 calls it ready."""
        engines = self._engines.current().values()
        return any(engine.failure is not None and model in (None, engine.name) for engine in engines)
