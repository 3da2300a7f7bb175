"""What the guard knows of readiness and Triton does not."""

from npu_runtime.serving.endpoints import Endpoints
from npu_runtime.serving.guard.triton_calls import is_loaded, steps_of
from npu_runtime.triton.loaded import LoadedEngines

NOT_SERVING = "the server is not ready: it is loading its models, or stopping"


class Readiness:
    """Triton 24.10 calls a dead engine ready. It also learns of a stop only once the requests have ended."""

    def __init__(self, engines: LoadedEngines, endpoints: Endpoints) -> None:
        self._engines = engines
        self._endpoints = endpoints
        # Whether Triton has loaded its models for the first time, and all public ports are open.
        self.has_started = False

    def is_serving(self) -> bool:
        return self.has_started and self._engines.is_serving()

    async def awaits_a_load(self, model: str) -> bool:
        """Whether Triton would call the model unknown, although it may be back in a moment."""
        is_due = bool(self._engines.loading()) or model in self._failed_engines()
        return is_due and not await is_loaded(self._endpoints, model)

    def server_problem(self) -> str | None:
        if not self.is_serving():
            return NOT_SERVING
        return _describe_failure(self._failed_engines())

    async def model_problem(self, model: str) -> str | None:
        """An ensemble is not ready if an engine among its steps has failed."""
        if not self.is_serving():
            return NOT_SERVING
        failed = self._failed_engines()
        if failed and model not in self._engines.current():
            return _describe_failure(failed & await steps_of(self._endpoints, model))
        return _describe_failure(failed & {model})

    def _failed_engines(self) -> set[str]:
        return {name for name, engine in self._engines.current().items() if engine.failure is not None}


def _describe_failure(engines: set[str]) -> str | None:
    return f"not ready: the engine of the model {min(engines)!r} has failed" if engines else None
