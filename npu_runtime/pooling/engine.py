"""The engine of a model that embeds or scores: packs texts into a step, and hands out its results."""

import logging
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from npu_runtime.checkpoint.task import Task
from npu_runtime.checkpoint.tensor_files import Safetensors
from npu_runtime.config import EngineConfig
from npu_runtime.distributed.watchdog import Watchdog
from npu_runtime.engine.engine import Stats
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import NpuError, UnavailableError
from npu_runtime.pooling.architecture import PoolingArchitecture
from npu_runtime.pooling.intake import PoolingIntake
from npu_runtime.pooling.request import PoolingRequest
from npu_runtime.pooling.scheduler import Place, TextScheduler
from npu_runtime.pooling.startup import start_pooling_runner

logger = logging.getLogger(__name__)


class PoolingEngine:
    """One thread at a time may use it. Any thread may use `intake` and `stats`."""

    def __init__(self, config: EngineConfig, folder: Path, task: Task) -> None:
        started = time.monotonic()
        architecture = PoolingArchitecture(config, folder, task)
        vocab_size = architecture.spec.vocab_size
        tensors = Safetensors(folder, architecture.scheme).as_source()
        self.task = task
        self.expert_tokens: list[int] = []
        self.tokenizer = Tokenizer.of(config, folder)
        self.tokenizer.check_fits(vocab_size)
        self.runner = start_pooling_runner(architecture, tensors, self.tokenizer)
        limits = self.runner.limits
        platform = self.runner.platform
        self.max_model_len = limits.max_model_len
        self.seats = limits.max_num_seqs
        self.intake = PoolingIntake(
            architecture, self.tokenizer, limits.max_model_len, self.runner.head.width
        )
        self._scheduler = TextScheduler(limits.max_num_seqs, limits.max_num_batched_tokens)
        self._requests: set[PoolingRequest] = set()
        self._num_started = 0
        # On the host there is no device to hang, and a long text may take any time.
        self._watchdog = Watchdog() if platform.is_asynchronous else None
        if self._watchdog:
            weakref.finalize(self, self._watchdog.close)
        logger.info(
            "loaded on %s in %.1f s: %s, %s with %s pooling, max_model_len %d, %d piecewise graphs",
            platform.describe(),
            time.monotonic() - started,
            platform.traits.describe_weights(),
            "a reranker" if task == "classify" else f"an embedder of {self.runner.head.width} dimensions",
            architecture.recipe.pooling_type,
            limits.max_model_len,
            len(self.runner.piecewise_graphs),
        )

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    @property
    def stats(self) -> Stats:
        return Stats(
            replayed_steps=self.runner.replayed_steps,
            piecewise_steps=self.runner.piecewise_steps,
            eager_steps=self.runner.eager_steps,
            preemptions=0,
            prefix_hit_tokens=0,
            running=self._num_started,
            waiting=max(len(self._requests) - self._num_started, 0),
        )

    @property
    def loss(self) -> UnavailableError | None:
        return self._watchdog.loss if self._watchdog else None

    def on_loss(self, action: Callable[[UnavailableError], None]) -> None:
        if self._watchdog:
            self._watchdog.on_loss = action

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.close()

    def collect_expert_load(self) -> None:
        """No pooling model has experts."""

    def add(self, request: PoolingRequest) -> None:
        self._requests.add(request)
        self._scheduler.add(request)

    def remove(self, request: PoolingRequest) -> None:
        """Does nothing if the request has been removed already."""
        if request in self._requests:
            self._requests.remove(request)
            self._scheduler.remove(request)
            self._num_started -= bool(request.started_at)

    def step(self) -> list[PoolingRequest]:
        """Completes one step. Returns the requests that have ended or failed."""
        places = self._scheduler.schedule()
        requests = dict.fromkeys(request for request, _ in places)
        now = time.monotonic()
        for request in requests:
            self._num_started += not request.started_at
            request.started_at = request.started_at or now
        try:
            if places:
                self._run(places)
        except UnavailableError as loss:
            return self._fail_all(self._requests, loss)
        except Exception as cause:
            logger.exception("a step failed")
            return self._fail_all(requests, NpuError(f"the engine failed in a step of this request: {cause}"))
        except BaseException:
            self._fail_all(requests, NpuError("a step of this request was interrupted"))
            raise
        ended = [request for request in requests if request.ended]
        for request in ended:
            self.remove(request)
        return ended

    def _run(self, places: list[Place]) -> None:
        # Attention in PyTorch takes neighbours of a similar length in one call.
        places.sort(key=lambda place: len(place[0].texts[place[1]].token_ids))
        with self._watchdog.stepping() if self._watchdog else nullcontext():
            outputs = self.runner.run([request.texts[index] for request, index in places])
        are_finite = np.isfinite(outputs).all(1)
        for (request, index), output, is_finite in zip(places, outputs, are_finite, strict=True):
            if is_finite:
                request.store(index, output)
            else:
                request.fail(NpuError("the model's output for this request is not finite"))

    def _fail_all(self, requests: Iterable[PoolingRequest], error: NpuError) -> list[PoolingRequest]:
        failed = list(requests)
        for request in failed:
            request.fail(error)
            self.remove(request)
        return failed
