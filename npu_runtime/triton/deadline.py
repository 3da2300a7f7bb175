"""When open requests must end. Triton tells a backend of an unload only once they all have, so this asks."""

import math
import time

import triton_python_backend_utils as pb_utils

_ASKING_SECONDS = 0.5
# From 26.03 on Triton answers by calling the model's `is_ready`, which needs the GIL that the question holds.
# Response parameters, of 25.01, are the last change before it that a backend can see.
_MAY_ASK = not hasattr(pb_utils.InferenceResponse, "parameters")


class Deadline:
    def __init__(self, model: str, version: str, patience: float) -> None:
        self._model, self._version, self._patience = model, version, patience
        self._next_question = 0.0
        # Warm-up requests come before the model is ready.
        self._was_ready = False
        self._after_unload = self._after_stop = math.inf

    def stop_in(self, seconds: float) -> None:
        self._after_stop = time.monotonic() + seconds

    def has_passed(self) -> bool:
        """For the responder's thread, while it has requests."""
        now = time.monotonic()
        if _MAY_ASK and now >= self._next_question:
            self._next_question = now + _ASKING_SECONDS
            if self._is_ready():
                self._was_ready, self._after_unload = True, math.inf
            elif self._was_ready:
                self._after_unload = min(self._after_unload, now + self._patience)
        return now >= min(self._after_unload, self._after_stop)

    def _is_ready(self) -> bool:
        try:
            return bool(pb_utils.is_model_ready(self._model, self._version))
        except pb_utils.TritonModelException:
            # The whole server is stopping.
            return False
