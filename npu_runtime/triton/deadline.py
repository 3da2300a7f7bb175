"""When open requests must end. Triton tells a backend of an unload only once they all have, so this asks.

It asks over HTTP: `pb_utils.is_model_ready` fails while the server stops, and then reads freed shared memory.
"""

import math
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from urllib.parse import quote

ADDRESS_VARIABLE = "TRITON_NPU_HTTP_ADDRESS"
_ASKING_SECONDS, _ANSWER_SECONDS = 0.5, 2


class Deadline:
    def __init__(self, model: str, version: str, patience: float) -> None:
        self._address = os.environ.get(ADDRESS_VARIABLE, "")
        self._path, self._patience = f"/v2/models/{quote(model, safe='')}/versions/{version}/ready", patience
        self._asker = ThreadPoolExecutor(1, "npu-deadline")
        self._question: Future[None] | None = None
        self._next_question = 0.0
        # Warm-up requests come before the model is ready, and a restricted route never says that it is.
        self._was_ready = False
        self._after_unload = self._after_stop = math.inf

    def stop_in(self, seconds: float) -> None:
        self._after_stop = time.monotonic() + seconds

    def has_passed(self) -> bool:
        """For the responder's thread, which calls it only while requests come."""
        now = time.monotonic()
        if self._address and now >= self._next_question and (not self._question or self._question.done()):
            self._next_question, self._question = now + _ASKING_SECONDS, self._asker.submit(self._ask)
        return now >= min(self._after_unload, self._after_stop)

    def _ask(self) -> None:
        try:
            with closing(HTTPConnection(self._address, timeout=_ANSWER_SECONDS)) as connection:
                connection.request("GET", self._path)
                is_ready = connection.getresponse().status == 200
        except ConnectionError:
            # The whole server is stopping.
            is_ready = False
        except (OSError, HTTPException):
            return
        if is_ready:
            self._was_ready, self._after_unload = True, math.inf
        elif self._was_ready:
            self._after_unload = min(self._after_unload, time.monotonic() + self._patience)
