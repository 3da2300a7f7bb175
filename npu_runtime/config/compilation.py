"""`compilation_config`: which steps are captured as graphs."""

from pydantic import PositiveInt, field_validator

from npu_runtime.errors import ConfigError
from npu_runtime.validation import Settings, choose_from

_GRAPH_MODES = ("FULL_AND_PIECEWISE", "FULL", "FULL_DECODE_ONLY", "PIECEWISE", "NONE")


class CompilationConfig(Settings):
    subject = "model.json, in 'compilation_config'"
    error = ConfigError

    cudagraph_mode: str = "FULL_AND_PIECEWISE"
    cudagraph_capture_sizes: tuple[PositiveInt, ...] = ()

    @field_validator("cudagraph_mode")
    @classmethod
    def _spell_mode(cls, mode: str) -> str:
        if mode.strip().upper() not in _GRAPH_MODES:
            raise ValueError(choose_from(mode, _GRAPH_MODES))
        return mode.strip().upper()

    @property
    def wants_whole_graphs(self) -> bool:
        return self.cudagraph_mode not in ("PIECEWISE", "NONE")

    @property
    def wants_pieces(self) -> bool:
        """FULL gets them too, as in vLLM where attention cannot be captured for a mixed batch."""
        return self.cudagraph_mode not in ("FULL_DECODE_ONLY", "NONE")
