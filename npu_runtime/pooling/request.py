"""One request to a pooling model: some texts, which may be spread over several steps."""

import time
from collections.abc import Callable

import numpy as np

from npu_runtime.errors import NpuError
from npu_runtime.pooling.head import Floats
from npu_runtime.runner.text_buffers import Text


class PoolingRequest:
    def __init__(self, texts: list[Text], width: int, finish: Callable[[Floats], Floats]) -> None:
        """`finish` turns the texts' outputs, each `width` wide, into the answer."""
        self.texts = texts
        self.num_tokens = sum(len(text.token_ids) for text in texts)
        # As in Triton, 1 is the highest, and 0 comes after all others.
        self.priority = 0
        # How many of the texts have been put into a step, and how many of those have their output.
        self.num_taken = 0
        self.num_done = 0
        self.error: NpuError | None = None
        self.ended = False
        # When its first step began, and when its last one ended. Both are 0 before that.
        self.started_at = 0.0
        self.ended_at = 0.0
        self._outputs = np.empty((len(texts), width), np.float32)
        self._finish = finish

    def store(self, index: int, output: Floats) -> None:
        self._outputs[index] = output
        self.num_done += 1
        if self.num_done == len(self.texts):
            self.ended = True
            self.ended_at = time.monotonic()

    def fail(self, error: NpuError) -> None:
        self.error = error
        self.ended = True

    def take_output(self) -> "PoolingRequest":
        """The engine's thread hands the request on as it is, and leaves `answer` to the one who waits."""
        return self

    def answer(self) -> Floats:
        """The vectors as [texts, dimensions], or the scores as [pairs]."""
        return self._finish(self._outputs)
