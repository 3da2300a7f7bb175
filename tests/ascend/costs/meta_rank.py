"""Rank 0 of a layout: the real Runner and Ascend platform on a chip without memory, with absent peers."""

import os
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import islice
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from npu_runtime.diagnostics.outline import AbsentTensors
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.layers.latent_attention import LatentAttentionSpec
from npu_runtime.layers.mlp import MlpSpec
from npu_runtime.models.decoder import DecoderLayer
from npu_runtime.models.spec import LayerSpec
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.platforms.ascend.platform import AscendPlatform
from npu_runtime.platforms.registry import PLATFORMS, create_traits
from npu_runtime.runner.batch import Batch, Chunk, Sequence
from npu_runtime.runner.startup import start_runner
from tests.ascend.costs.meta_npu import MetaNpu

_PART_NAMES = {
    AttentionSpec: "attention",
    LatentAttentionSpec: "MLA",
    DeltaNetSpec: "delta rule",
    MlpSpec: "MLP",
    MoeSpec: "MoE",
}


def _name_of(part):
    if indexer := getattr(part, "indexer", None):
        return "sparse MLA" if indexer.borrowed else "indexer + sparse MLA"
    return _PART_NAMES[type(part)]


class LayerEnd(NamedTuple):
    """In a step's log, it follows the last call of a decoder layer."""

    kind: str
    is_draft: bool
    depth: int = 0  # of the step or the pass that the layer ran


class Sampled(NamedTuple):
    """In a step's log: a call of one of the operators that take sampling options."""

    method: object
    args: tuple


class _Layers:
    """Marks the end of each layer in the log. Where nothing is logged, it skips the repeats of a kind."""

    def __init__(self, memory, count):
        self._memory = memory
        self._count = count
        self._ends = {}
        self._of_kind = defaultdict(list)
        self._repeats = set()
        self._borrowers = set()

    @contextmanager
    def watching(self):
        build, run = DecoderLayer.__init__, DecoderLayer.__call__

        def build_and_note(block, *args):
            build(block, *args)
            spec = next(each for each in args if isinstance(each, LayerSpec))
            kind = " + ".join(map(_name_of, spec))
            self._ends[block] = LayerEnd(kind, is_draft=len(self._ends) >= self._count)
            indexer = getattr(spec.mixer, "indexer", None)
            alike = self._of_kind[self._ends[block], indexer]
            alike.append(block)
            if len(alike) > 2:
                self._repeats.add(block)
            if indexer and indexer.borrowed:
                self._borrowers.add(block)

        def run_or_skip(block, x, residual, cache, step, choice, *rest):
            lacks_positions = block in self._borrowers and not choice.is_lent
            if self._memory.log is None and (block in self._repeats or lacks_positions):
                choice.is_lent = False
                return x, residual
            output = run(block, x, residual, cache, step, choice, *rest)
            self._memory.note(self._ends[block]._replace(depth=step.depth))
            return output

        with mock.patch.multiple(DecoderLayer, __init__=build_and_note, __call__=run_or_skip):
            yield


class _Platform(AscendPlatform):
    """Captures each graph with a few layers, for its limits and memory, and whole if a step replays it."""

    def __init__(self, config, model, device, measures_memory):
        super().__init__(config, model, device, forced=None)
        self._measures_memory = measures_memory
        self._sketches = []
        for name in ("sample", "report"):
            setattr(self.ops, name, partial(self._note_sampling, getattr(self.ops, name)))
        if model.routing:
            self.ops.route = partial(self._route_evenly, self.ops.route, model.routing.experts)

    def form_group(self, partition):
        self.device.group_settings = {}
        group = super().form_group(partition)
        if size := self.device.group_settings.get("hccl_buffer_size"):
            self.device.runtime.buffer_sizes[group.name] = size
        return group

    def capture(self, forward, step):
        capture = super().capture
        if self._measures_memory:
            self._sketches.append(capture(forward, step))

        @cache
        def whole():
            runtime = self.device.runtime
            with runtime.memory.logging(None), mock.patch.object(runtime, "logs_graphs", True):
                return capture(forward, step)

        return lambda step: whole()(step)

    def _note_sampling(self, method, *args):
        self.device.emulated.note(Sampled(method, args))
        return method(*args)

    def _route_evenly(self, route, experts, *args):
        """All-to-all reads the tokens of each expert back to the host, and sizes its tensors by them."""
        weights, ids = route(*args)
        each = -(-ids.numel() // experts)
        self.device.emulated.read_back = lambda tensor: torch.full(
            tensor.shape, each if tensor.shape[-1:] == (experts,) else 0, dtype=tensor.dtype
        )
        return weights, ids


class MetaRank:
    def __init__(self, runner, npu):
        self.runner = runner
        self.npu = npu

    def decode(self, load, params):
        """The log of a steady decode step of this replica's share of the load."""
        runner, limits = self.runner, self.runner.limits
        streams = load.streams_of_busiest(runner.platform.traits.config.data_parallel_size)
        blocks = limits.blocks_for(load.context + load.depth)
        prompt_len = load.context - 2
        layout = runner.caches.layout
        slots = (slot for page in range(layout.state_pages) for slot in layout.slots_of(page))
        sequences = []
        for seat in range(streams):
            first = limits.padding_blocks + seat * blocks
            own = list(range(first, first + blocks))
            sequence = Sequence([0] * prompt_len, prompt_len, params, 0, frozenset(), seat=seat)
            sequence.block_tables = [own] * len(layout.windows)
            sequence.state_slots = tuple(islice(slots, layout.slots_per_sequence))
            sequences.append(sequence)
        # The end of a prompt brings a request's settings, and the first decode step lays the batch out.
        self._run(Batch(chunks=[Chunk(each, prompt_len - 1, prompt_len) for each in sequences]), 0, None)
        self._run(Batch(sequences, [prompt_len] * streams, [0] * streams), load.depth, None)
        return self._run(Batch(sequences, [prompt_len + 1] * streams, [0] * streams), load.depth, [])

    def _run(self, batch, depth, log):
        with self.npu.emulated.logging(log):
            self.runner.launch(batch, depth)
            self.runner.collect()
        return log


@contextmanager
def start_rank(config, architecture, total_bytes=None, measures_memory=True):
    """The peers agree to all that this rank proposes, as they do when its replica is the busiest."""
    # Without values, no fused call can be compared with the reference.
    config = config.on_device(0).model_copy(update={"check_operators": False})
    npu = MetaNpu(config.platform.removeprefix("ascend_"), total_bytes=total_bytes)
    dtype = create_traits(config, architecture.shape(config)).dtype
    checkpoint = SimpleNamespace(
        has_cache_scales=False, architecture=architecture, tensors=AbsentTensors(dtype, architecture.scheme)
    )
    platform = partial(_Platform, device=npu, measures_memory=measures_memory)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.dict(PLATFORMS, {config.platform: platform}))
        stack.enter_context(_Layers(npu.emulated, len(architecture.spec.layers)).watching())
        if config.world_size > 1:
            dist.init_process_group("fake", rank=0, world_size=config.world_size, store=FakeStore())
            stack.callback(dist.destroy_process_group)
        yield MetaRank(start_runner(config, checkpoint), npu)
