"""The engine behind the `npu` Triton backend. docs/python-api.md describes the names exported here."""

from importlib import import_module
from typing import TYPE_CHECKING

from npu_runtime.chat.completion import ChatCompletion, ToolCall
from npu_runtime.config import EngineConfig
from npu_runtime.engine.completion import Completion, Logprob
from npu_runtime.errors import (
    ConfigError,
    InvalidRequestError,
    NpuError,
    UnavailableError,
    UnsupportedRequestError,
)
from npu_runtime.garbage import collector_paused
from npu_runtime.sampling.params import SamplingParams

if TYPE_CHECKING:
    from npu_runtime.llm import LLM
    from npu_runtime.pooling.params import PoolingParams

__all__ = [
    "LLM",
    "ChatCompletion",
    "Completion",
    "ConfigError",
    "EngineConfig",
    "InvalidRequestError",
    "Logprob",
    "NpuError",
    "PoolingParams",
    "SamplingParams",
    "ToolCall",
    "UnavailableError",
    "UnsupportedRequestError",
]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds and hundreds of megabytes, which `triton-npu serve` has no use for.
    if name == "LLM":
        with collector_paused():
            return import_module("npu_runtime.llm").LLM
    if name == "PoolingParams":
        return import_module("npu_runtime.pooling.params").PoolingParams
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
