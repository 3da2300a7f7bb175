"""The engine: schedules a step, runs it, and hands each token to its request."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from operator import add
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from npu_runtime.checkpoint.checkpoint import Checkpoint
from npu_runtime.checkpoint.download import checkpoint_folder
from npu_runtime.config import EngineConfig
from npu_runtime.engine.cache_manager import CacheManager
from npu_runtime.engine.draft_plan import DraftPlan
from npu_runtime.engine.intake import Intake
from npu_runtime.engine.matchers import MatcherPool
from npu_runtime.engine.overlap import give_next_tokens, move_past_drafts, rows_in
from npu_runtime.engine.pacer import Arrivals, Load, Pacer
from npu_runtime.engine.request import Request
from npu_runtime.engine.routing import choose_replica
from npu_runtime.engine.scheduler import Scheduler
from npu_runtime.engine.speculator import Speculator
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import NpuError, UnavailableError, cannot_see
from npu_runtime.moe.dispatch import describe_layout
from npu_runtime.runner.batch import Batch, Samples, ScoredToken, Sequence
from npu_runtime.runner.limits import Limits
from npu_runtime.runner.replicas import BeforeLoading, Replicas

if TYPE_CHECKING:
    from npu_runtime.engine.adapter_library import AdapterLibrary
    from npu_runtime.engine.adapter_slots import AdapterSlots
    from npu_runtime.engine.image_intake import ImageIntake
    from npu_runtime.engine.tower_queue import TowerQueue
    from npu_runtime.engine.tower_turns import TowerTurns
    from npu_runtime.images.formats import ImageFormat

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stats:
    replayed_steps: int
    eager_steps: int
    preemptions: int
    prefix_hit_tokens: int
    drafted_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()
    depth: int = 0
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0
    prefix_query_tokens: int = 0
    piecewise_steps: int = 0  # those of the replayed steps that ran in pieces around attention
    encoded_images: int = 0

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)


class _InFlightStep(NamedTuple):
    """A step that has been launched, and whose tokens have not been read back."""

    batches: list[Batch]  # one for each replica
    load: Load
    prefill_tokens: int
    started: float
    plan: DraftPlan | None  # None if no drafts were looked for


class Engine:
    """One thread at a time may use it. Any thread may use `intake`, `stats` and `expert_tokens`."""

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint | None = None,
        before_loading: BeforeLoading | None = None,
        folder: Path | None = None,
    ) -> None:
        """`folder` is the checkpoint's, if the caller has found it already."""
        started = time.monotonic()
        checkpoint = checkpoint or Checkpoint(folder or checkpoint_folder(config), config.hf_overrides)
        self.tokenizer = Tokenizer.of(config, checkpoint.folder)
        self.tokenizer.check_fits(checkpoint.architecture.spec.vocab_size)
        self.adapters = _open_library(config) if config.enable_lora else None
        self.replicas = Replicas(config, checkpoint, before_loading)
        self.runner = self.replicas.runner
        limits = self.runner.limits
        layout = self.runner.caches.layout
        self.image_format = self.runner.tower.images if self.runner.tower else None
        # Why a model that has a vision tower runs without it.
        self.image_absence = self.runner.tower_absence
        open_images = cache(
            partial(_open_image_intake, self.image_format, self.image_absence, self.tokenizer, config, limits)
        )
        self.intake = Intake(
            self.tokenizer, limits, checkpoint.eos_token_ids, config.seed, self.adapters, open_images
        )
        self._adapter_slots = self._create_adapter_slots(self.adapters) if self.adapters else None
        self.task = "generate"
        self.max_model_len = limits.max_model_len
        self.seats = limits.max_num_seqs * config.data_parallel_size
        self._matchers = MatcherPool()
        self._schedulers = [
            Scheduler(
                CacheManager(layout, limits.max_num_batched_tokens, config.enable_prefix_caching),
                limits.max_num_seqs,
                limits.max_num_batched_tokens,
                self._matchers.paused,
                self._create_tower_queue(),
            )
            for _ in range(config.data_parallel_size)
        ]
        self._requests: dict[Sequence, Request] = {}
        self.speculator = Speculator(self.runner, self._requests)
        self._pacer = Pacer(limits.max_num_batched_tokens)
        self._tower_turns = self._create_tower_turns()
        self._arrivals = Arrivals()
        # On an asynchronous device, the step that runs between two calls of `step`.
        self._in_flight: _InFlightStep | None = None
        # A caller that reads no streams sets this, so that prefills are not paced.
        self.is_offline = False
        # Taking the load resets it, so the tokens of the profile run and the captures do not count.
        self.expert_tokens = [0] * len(self.runner.take_expert_load())
        self._scheduler_of: dict[Sequence, Scheduler] = {}
        if config.world_size > 1:
            logger.info("%s", describe_layout(config, self.runner.dispatch))
        logger.info(
            "loaded on %s in %.1f s: %s, max_model_len %d, %s KV cache of %d tokens, %d decode graphs, "
            "%d piecewise graphs",
            self.runner.platform.describe(),
            time.monotonic() - started,
            self.runner.platform.traits.describe_weights(),
            limits.max_model_len,
            "an int8" if config.wants_int8_cache else "a",
            layout.num_tokens,
            len(self.runner.graphs),
            len(self.runner.piecewise_graphs),
        )

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._num_awaiting_adapters)

    @property
    def stats(self) -> Stats:
        schedulers = self._schedulers
        return Stats(
            replayed_steps=self.runner.replayed_steps,
            piecewise_steps=self.runner.piecewise_steps,
            eager_steps=self.runner.eager_steps,
            preemptions=sum(scheduler.preemptions for scheduler in schedulers),
            prefix_hit_tokens=sum(scheduler.prefix_hit_tokens for scheduler in schedulers),
            drafted_tokens=self.speculator.drafted_tokens,
            accepted_by_position=tuple(self.speculator.accepted_by_position),
            depth=self.speculator.depth,
            running=sum(scheduler.num_running for scheduler in schedulers),
            waiting=sum(len(scheduler.waiting) for scheduler in schedulers) + self._num_awaiting_adapters,
            kv_cache_usage=fmean(scheduler.cache.usage for scheduler in schedulers),
            prefix_query_tokens=sum(scheduler.prefix_query_tokens for scheduler in schedulers),
            encoded_images=self._tower_turns.encoded_images if self._tower_turns else 0,
        )

    @property
    def loss(self) -> UnavailableError | None:
        return self.replicas.loss

    def on_loss(self, action: Callable[[UnavailableError], None]) -> None:
        self.replicas.on_loss(action)

    def close(self) -> None:
        self.replicas.close()

    def collect_expert_load(self) -> None:
        """Brings `expert_tokens` up to date. That waits for the device, so it is no part of a step."""
        if self.expert_tokens:
            self.expert_tokens = list(map(add, self.expert_tokens, self.replicas.take_expert_load()))

    def add(self, request: Request) -> None:
        if request.adapter and self._adapter_slots:
            self._adapter_slots.add(request)
            for ready in self._adapter_slots.take_ready():
                self._add_to_scheduler(ready)
        else:
            self._add_to_scheduler(request)

    def _add_to_scheduler(self, request: Request) -> None:
        sequence = request.sequence
        leader = sequence.leader
        if leader is not None and leader in self._requests:
            # The `n` answers to one prompt stay together, so that it is computed once.
            scheduler = self._scheduler_of[leader]
            awaited = None if leader.num_generated else leader
        else:
            scheduler = choose_replica(self._schedulers, sequence)
            awaited = None
        if request.is_bulk:
            self._arrivals.add_bulk(sequence)
        else:
            self._arrivals.add(awaited, is_first=not self._requests)
        self._requests[sequence] = request
        self._scheduler_of[sequence] = scheduler
        scheduler.add(sequence, request.priority)

    def remove(self, request: Request) -> None:
        """Frees what the request holds. Does nothing if it has been removed already."""
        sequence = request.sequence
        if request.adapter and self._adapter_slots:
            self._adapter_slots.remove(request)
        if self._requests.pop(sequence, None):
            self.speculator.finish(request)
            self._scheduler_of.pop(sequence).remove(sequence)
            self._arrivals.remove(sequence)
            self._matchers.drop(sequence)

    def step(self) -> list[Request]:
        """Completes one batch on each replica. Returns the requests that have new output or have failed.

        On an asynchronous device the next step may be in flight by then, which hides the work on the text.
        """
        if failed := self._matchers.release():
            return [self._fail(request, _error_of(cause)) for request, cause in failed]
        if self._adapter_slots and self._in_flight is None:
            refused = self._advance_swap(self._adapter_slots)
            if refused or not self._requests:
                return refused
        awaits_images = self._tower_turns is not None and self._tower_turns.has_work
        if awaits_images and self._in_flight is None and (unserved := self._take_tower_turn()):
            return unserved
        self._arrivals.count_step()
        in_flight = self._in_flight
        self._in_flight = None
        batches, load = (in_flight.batches, in_flight.load) if in_flight else self._schedule()
        if self._tower_turns and not any(batches) and self._tower_turns.has_work:
            return []
        if self._matchers.paused and not any(batches):
            self._matchers.await_any()
            return []
        try:
            return self._run(batches, load, in_flight)
        except BaseException:
            # The step may have advanced their recurrent state, or given only some of them their tokens.
            self._fail_all(batches, NpuError("a step of this request was interrupted"))
            raise

    @property
    def _num_awaiting_adapters(self) -> int:
        return self._adapter_slots.num_waiting if self._adapter_slots else 0

    def _create_adapter_slots(self, library: "AdapterLibrary") -> "AdapterSlots":
        from npu_runtime.engine.adapter_slots import AdapterSlots

        library.warn_of_faults(self.runner.adapter_loader)
        return AdapterSlots(self.runner.limits.max_loras, self.replicas.swap_adapter)

    def _advance_swap(self, slots: "AdapterSlots") -> list[Request]:
        """Returns the requests that have failed."""
        try:
            refused = slots.advance(is_idle=not self._requests) if slots.can_advance else []
        except UnavailableError as loss:
            return self._fail_everything(loss)
        for ready in slots.take_ready():
            self._add_to_scheduler(ready)
        return [self._fail(request, error) for request, error in refused]

    def _create_tower_queue(self) -> "TowerQueue | None":
        if self.runner.tower is None:
            return None
        from npu_runtime.engine.tower_queue import TowerQueue

        return TowerQueue(self.runner.tower.sizes.kept_tokens, self.runner.limits.max_num_batched_tokens)

    def _create_tower_turns(self) -> "TowerTurns | None":
        if self.runner.tower is None:
            return None
        from npu_runtime.engine.tower_turns import TowerTurns

        return TowerTurns(self._schedulers, self._pacer, self.replicas.run_tower)

    def _take_tower_turn(self) -> list[Request]:
        """Returns the requests that have failed."""
        assert self._tower_turns
        try:
            failed = self._tower_turns.take_turn(self._load())
        except UnavailableError as loss:
            return self._fail_everything(loss)
        return [self._fail(self._requests[sequence], error) for sequence, error in failed]

    def _run(self, batches: list[Batch], load: Load, in_flight: _InFlightStep | None) -> list[Request]:
        try:
            in_flight = in_flight or self._launch(batches, load, self.speculator.plan(batches))
            samples = self._complete(in_flight)
        except UnavailableError as loss:
            return self._fail_everything(loss)
        except Exception as cause:
            logger.exception("a step failed")
            return self._fail_all(batches, NpuError(f"the engine failed in a step of this request: {cause}"))
        advanced: list[Request] = []
        for scheduler, batch, batch_samples in zip(self._schedulers, batches, samples, strict=True):
            advanced += self._advance(scheduler, batch, batch_samples, in_flight.plan)
        if in_flight.plan:
            self.speculator.record(in_flight.plan, samples)
        return advanced

    def _load(self) -> Load:
        decoding = sum(map(Scheduler.count_ready_to_decode, self._schedulers))
        prefills = len(self._requests) - decoding - len(self._matchers.paused)
        is_overtaking = prefills > 1 and any(map(Scheduler.has_short_prefill_behind_long, self._schedulers))
        is_offline = self.is_offline or 0 < self._arrivals.num_bulk == len(self._requests)
        return self._arrivals.load(decoding, prefills, is_offline, is_overtaking)

    def _schedule(self) -> tuple[list[Batch], Load]:
        load = self._load()
        allowance = self._pacer.allowance(load)
        return [scheduler.schedule(allowance) for scheduler in self._schedulers], load

    def _launch(self, batches: list[Batch], load: Load, plan: DraftPlan | None) -> _InFlightStep:
        # A chunk of one token fits a decode graph, so it does not count as a prefill.
        prefills = [each.num_tokens - len(each.decoding) for each in batches if each.num_tokens > len(each)]
        step = _InFlightStep(batches, load, max(prefills, default=0), time.perf_counter(), plan)
        self._pacer.count(load, step.prefill_tokens)
        self.replicas.launch(plan.batches if plan else batches, plan.depth if plan else 0)
        return step

    def _complete(self, step: _InFlightStep) -> list[Samples]:
        """Prepares the next step while this one runs, and launches it as soon as this one's tokens are in."""
        drafts = step.plan.most_drafts if step.plan else 0
        try:
            following = (
                self._schedule_ahead(step.batches, drafts) if self.runner.platform.is_asynchronous else []
            )
            # By replica: for each row of the next step, the row of this step that samples its token.
            source_rows = list(map(rows_in, step.batches, following))
            # Without drafts in either step, the next one's positions are known already.
            is_plain = bool(following) and not drafts and self.speculator.skips_drafts()
            if is_plain:
                self.replicas.prepare(following)
        finally:
            samples = self.replicas.collect()
        self._pacer.record(step.load, step.prefill_tokens, time.perf_counter() - step.started)
        samples = self.speculator.collect(step.plan, samples)
        if is_plain:
            if give_next_tokens(following, source_rows, samples):
                self._in_flight = self._launch(following, self._load(), None)
        elif following:
            caches = [scheduler.cache for scheduler in self._schedulers]
            if unappended := move_past_drafts(following, source_rows, samples, caches):
                plan = self.speculator.plan(following, unappended)
                self._in_flight = self._launch(following, self._load(), plan)
        return samples

    def _schedule_ahead(self, running: list[Batch], drafts: int) -> list[Batch]:
        """Only whole graphs overlap, since launching any other step would hold back this step's tokens."""
        is_eager = (running[0] or self.runner.in_lockstep) and not self.runner.has_replayed
        if is_eager or any(batch.chunks for batch in running):
            return []
        # The tower runs only while no step is in flight.
        if self._tower_turns and self._tower_turns.has_work:
            return []
        # A slot is written only while no step is in flight.
        if self._adapter_slots and self._adapter_slots.can_advance:
            return []
        allowance = self._pacer.allowance(self._load())
        batches = []
        for scheduler in self._schedulers:
            batch = scheduler.schedule_ahead(allowance, drafts)
            if batch is None:
                return []
            batches.append(batch)
        return batches if any(batches) else []

    def _advance(
        self, scheduler: Scheduler, batch: Batch, samples: Samples, plan: DraftPlan | None
    ) -> list[Request]:
        """Gives each request its tokens, and commits the step."""
        token_ids, scores, prompt_scores, _ = samples
        sampled = list(enumerate(batch.decoding))
        advanced = []
        for row, chunk in enumerate(batch.chunks, start=len(sampled)):
            has_failed = token_ids[row][0] < 0
            if row in prompt_scores and not has_failed:
                scored = self._requests[chunk.sequence]
                scored.add_prompt_scores(prompt_scores[row])
                if not chunk.samples:
                    advanced.append(scored)
            # A chunk in the middle of a prompt samples nothing, but it may still fail.
            if chunk.samples or has_failed:
                sampled.append((row, chunk.sequence))
                self._arrivals.end_prefill(chunk.sequence)
        requests = self._requests
        ended = []
        for row, sequence in sampled:
            request = requests.get(sequence)
            if request is None:
                # It has stopped, or been cancelled, since this step was launched.
                continue
            new_ids = token_ids[row]
            try:
                if len(new_ids) > 1 or new_ids[0] < 0 or row in scores or request.matcher:
                    self._append_each(request, new_ids, scores.get(row), plan)
                else:
                    request.append(new_ids[0], None)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as cause:  # a panic in a library's Rust code is no Exception
                self._fail(request, _error_of(cause))
            advanced.append(request)
            if request.ended:
                ended.append(request)
        scheduler.commit(batch.chunks)
        for request in ended:
            self.remove(request)
        return advanced

    def _append_each(
        self,
        request: Request,
        token_ids: list[int],
        scores: list[list[ScoredToken]] | None,
        plan: DraftPlan | None,
    ) -> None:
        """Appends a row's tokens, and removes from `token_ids` those that the constraints rule out."""
        assumed = plan.allowed.get(request.sequence) if plan else None
        for place, token_id in enumerate(token_ids):
            if token_id < 0:
                self._retry_or_fail(request, had_drafts=bool(plan and plan.has_drafts_for(request.sequence)))
                return
            if place and assumed and not request.keeps_sample(token_id, assumed[place]):
                del token_ids[place:]
                return
            request.append(token_id, scores[place] if scores else None)
            if request.ended:
                return
            if request.matcher:
                self._matchers.follow(request)

    def _retry_or_fail(self, request: Request, had_drafts: bool) -> None:
        """Handles logits that are not finite. A draft may be to blame, and a recomputation has no drafts."""
        if had_drafts:
            self._scheduler_of[request.sequence].preempt(request.sequence)
        else:
            self._fail(request, NpuError("the model's logits for this request are not finite"))

    def _fail_everything(self, error: NpuError) -> list[Request]:
        waiting = self._adapter_slots.waiting if self._adapter_slots else []
        return [self._fail(request, error) for request in (*self._requests.values(), *waiting)]

    def _fail_all(self, batches: list[Batch], error: NpuError) -> list[Request]:
        requests = [self._requests.get(sequence) for batch in batches for sequence in batch.sequences]
        return [self._fail(request, error) for request in requests if request]

    def _fail(self, request: Request, error: NpuError) -> Request:
        request.fail(error)
        self.remove(request)
        return request


def _open_library(config: EngineConfig) -> "AdapterLibrary":
    # Imported here, since most engines have no adapters.
    from npu_runtime.engine.adapter_library import AdapterLibrary

    return AdapterLibrary(config)


def _open_image_intake(
    images: "ImageFormat | None", absence: str, tokenizer: Tokenizer, config: EngineConfig, limits: Limits
) -> "ImageIntake":
    if images is None:
        raise cannot_see(absence)
    # Imported with the first image, since it brings Pillow.
    from npu_runtime.engine.image_intake import ImageIntake

    return ImageIntake(images, limits.has_mrope, tokenizer, config, limits.max_model_len)


def _error_of(cause: BaseException) -> NpuError:
    if isinstance(cause, NpuError):
        return cause
    logger.error("a token could not be added to its answer", exc_info=cause)
    return NpuError(f"the engine failed on this request's answer: {cause}")
