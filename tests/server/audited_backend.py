"""The real backend, with a record of how it uses Triton.

A request with the id `audit` writes it to audit.json. After cancelled streams, `finalize` may never come.
"""

import json
import threading
from collections import Counter
from pathlib import Path

import triton_python_backend_utils as pb_utils

from backend import model
from npu_runtime.triton.metrics import Metrics

counts, threads = Counter(), set()


class Sender:
    def __init__(self, real):
        self._real, self._has_ended = real, False

    def send(self, response, flags=0):
        self._record()
        self._has_ended |= bool(flags)
        counts["finals"] += bool(flags)
        self._real.send(response, flags)

    def is_cancelled(self):
        self._record()
        return self._real.is_cancelled()

    def _record(self):
        threads.add(threading.current_thread().name)
        counts["after the final flag"] += self._has_ended


class Request:
    def __init__(self, real):
        self._real = real
        counts["requests"] += 1

    def __getattr__(self, name):
        return getattr(self._real, name)

    def get_response_sender(self):
        return Sender(self._real.get_response_sender())


def recorded(method):
    def call(*arguments, **options):
        threads.add(threading.current_thread().name)
        counts["metrics"] += 1
        method(*arguments, **options)

    return call


Metrics.publish, Metrics._observe = recorded(Metrics.publish), recorded(Metrics._observe)


class TritonPythonModel(model.TritonPythonModel):
    def execute(self, requests):
        if requests[0].request_id() == "audit":
            record = json.dumps({**counts, "threads": [*threads]})
            Path(pb_utils.get_model_dir(), "audit.json").write_text(record)
        return super().execute(list(map(Request, requests)))
