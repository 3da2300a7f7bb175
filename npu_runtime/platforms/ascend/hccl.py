"""HCCL's settings. torch_npu reads them from the environment, and only for a process's first group."""

import math
import os

from npu_runtime.errors import ConfigError
from npu_runtime.platforms.traits import ModelShape

_BUFFER_VARIABLE, _DEFAULT_BUFFER_MB = "HCCL_BUFFSIZE", 200
# The A3's formula for MC2's buffer, with the A2's fixed part, covers both chips.
_ROW_EXTRA_BYTES, _ROW_ALIGNMENT, _FIXED_MB = 96, 512, 4
# Older releases know only the second.
_WATCHDOG_VARIABLES = ("TORCH_HCCL_ASYNC_ERROR_HANDLING", "HCCL_ASYNC_ERROR_HANDLING")


def settle_environment() -> None:
    """Call before a group is formed."""
    # Written down, so that a later engine in this process sees what size the buffers have.
    os.environ.setdefault(_BUFFER_VARIABLE, str(_DEFAULT_BUFFER_MB))
    # The watchdog aborts the process when a collective fails, and rank 0 must live to answer UNAVAILABLE.
    if os.environ.keys().isdisjoint(_WATCHDOG_VARIABLES):
        os.environ.update(dict.fromkeys(_WATCHDOG_VARIABLES, "0"))


def reserve_buffer(model: ModelShape, ranks: int, tokens_per_rank: int) -> None:
    """Sizes the buffer for MC2's case that every token goes to one rank. Call before all else."""
    assert model.routing
    row_bytes = math.ceil((2 * model.hidden_size + _ROW_EXTRA_BYTES) / _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    rows = tokens_per_rank * (model.routing.experts + model.routing.top_k + 1)
    needed = math.ceil(2 * rows * row_bytes / 2**20) + _FIXED_MB
    given = os.environ.setdefault(_BUFFER_VARIABLE, str(max(needed, _DEFAULT_BUFFER_MB)))
    if not given.strip().isdecimal() or int(given) < needed:
        raise ConfigError(
            f"{_BUFFER_VARIABLE} must be at least {needed} for {tokens_per_rank} tokens on each of {ranks} "
            "ranks; unset it in a new process, or lower 'max_num_seqs'"
        )
