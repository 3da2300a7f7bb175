"""What the platforms share to capture a step in pieces.

Attention and recurrence depend on the lengths of a batch's sequences, which no two prefills share. All else
treats each token by itself. So the stretches between those calls are captured for a padded number of tokens,
and the calls themselves run eagerly between the replays, on the real tokens only.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from npu_runtime.step import Cut, EagerWork, Step

_Result = TypeVar("_Result")


def run_on_real_tokens(work: EagerWork, step: Step, padded_inputs: Sequence[Tensor]) -> Tensor:
    tokens = step.host_query_ends[-1]
    return work(step, [padded[:tokens] for padded in padded_inputs])


class Handover:
    """The buffers through which a device's pieces and the eager work between them pass tensors.

    All layers share them. If each layer kept its own, no graph could reuse their memory.
    """

    def __init__(self) -> None:
        self._inputs: dict[tuple[int, torch.Size, torch.dtype], Tensor] = {}
        self._outputs: dict[tuple[tuple[int, ...], torch.dtype], Tensor] = {}

    def store(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Copies of the inputs, which are valid until the next call."""
        copies = []
        for place, source in enumerate(inputs):
            key = (place, source.shape, source.dtype)
            if key not in self._inputs:
                self._inputs[key] = torch.empty(source.shape, dtype=source.dtype, device=source.device)
            copies.append(self._inputs[key].copy_(source))
        return copies

    def output(self, like: Tensor, token_shape: tuple[int, ...]) -> Tensor:
        """The first piece that uses it zeroes it, so its padding rows hold nothing of an earlier step."""
        key = (token_shape, like.dtype)
        if key not in self._outputs:
            self._outputs[key] = like.new_zeros((len(like), *token_shape))
        return self._outputs[key]


def rehearse(forward: Callable[[Cut], _Result]) -> tuple[_Result, Handover]:
    """Runs only the pieces, without capturing them. Returns all that their graphs would keep in memory."""
    handover = Handover()

    def skip_work(work: EagerWork, inputs: Sequence[Tensor], token_shape: tuple[int, ...]) -> Tensor:
        handover.store(inputs)
        return handover.output(inputs[0], token_shape)

    return forward(skip_work), handover
