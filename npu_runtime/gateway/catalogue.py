"""The loaded engines, by the names that clients may use."""

from itertools import islice
from pathlib import Path

from npu_runtime.errors import UnavailableError
from npu_runtime.gateway.failures import NotFoundError
from npu_runtime.request_limits import DEFAULT_LIMITS, RequestLimits
from npu_runtime.triton.loaded import LoadedEngine, LoadedEngines
from npu_runtime.validation import quote

_NOT_SERVING = "the server is loading its models or is stopping, so try again later"
_MOST_SHOWN_ADAPTERS = 20


class Catalogue:
    """Looks at the engines' records on each call, since Triton may load and unload models."""

    def __init__(self, folder: Path) -> None:
        self._loaded = LoadedEngines(folder)

    def engines(self) -> dict[str, LoadedEngine]:
        """A name that Triton has for a model outranks another model's `served_model_name`."""
        loaded = self._loaded.current()
        names = {name: engine for engine in loaded.values() for name in engine.config.served_model_name}
        return names | loaded

    def adapters(self) -> dict[str, LoadedEngine]:
        """The engine of each LoRA adapter. A model's name outranks an adapter's."""
        found: dict[str, LoadedEngine] = {}
        for engine in self._loaded.current().values():
            for name in engine.config.adapter_folders.names():
                found.setdefault(name, engine)
        engines = self.engines()
        return {name: engine for name, engine in found.items() if name not in engines}

    def find(self, name: str) -> tuple[str, LoadedEngine]:
        """Returns the name to answer with, and the engine that has this name or an adapter of this name.

        An empty name stands for the only engine.
        """
        engines = self.engines()
        if not name and len(self._loaded.current()) == 1:
            name = next(iter(engines))
        if name in engines:
            return name, engines[name]
        for engine in self._loaded.current().values():
            if engine.config.adapter_folders.find(name):
                return name, engine
        loading = self._loaded.loading()
        # The further names of a model are unknown until it has loaded.
        if loading - engines.keys():
            raise UnavailableError(f"the model {quote(min(loading))} is loading, so try again later")
        served = ", ".join([*engines, *islice(self.adapters(), _MOST_SHOWN_ADAPTERS)]) or "none"
        raise NotFoundError(f"the model {quote(name)} is not served here; those served are: {served}")

    def check_serving(self) -> None:
        if not self._loaded.is_serving():
            raise UnavailableError(_NOT_SERVING)

    def check_health(self) -> None:
        self.check_serving()
        engines = self._loaded.current()
        if not engines:
            raise UnavailableError("a model is loading" if self._loaded.loading() else "no model is loaded")
        for engine in engines.values():
            check_alive(engine)

    def body_limits(self) -> RequestLimits:
        """The widest among the engines, since only the body names its own."""
        limits = [engine.config.request_limits for engine in self._loaded.current().values()]
        if len(limits) <= 1:
            return limits[0] if limits else DEFAULT_LIMITS
        keys = ("max_body_bytes", "max_parameter_depth", "max_open_bytes")
        return limits[0].model_copy(update={key: max(getattr(each, key) for each in limits) for key in keys})


def is_adapter(name: str, engine: LoadedEngine) -> bool:
    """For what `Catalogue.find` has returned."""
    return name != engine.name and name not in engine.config.served_model_name


def check_alive(engine: LoadedEngine) -> None:
    if engine.failure:
        raise UnavailableError(f"the engine of the model {engine.name} has failed: {engine.failure}")
