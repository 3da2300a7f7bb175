"""An Ascend chip for tests: the real platform and the real torch_npu wheel, on emulated memory."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch._dynamo.backends.common import aot_autograd

from npu_runtime.platforms.ascend.chip_310p import ASCEND_310P
from npu_runtime.platforms.ascend.chip_a2 import ASCEND_A2
from npu_runtime.platforms.ascend.device import NpuDevice
from npu_runtime.platforms.ascend.platform import AscendPlatform
from npu_runtime.platforms.ascend.stack import release
from tests.ascend import (  # noqa: F401
    aclnn_stand_ins,
    atb_stand_ins,
    delta_stand_ins,
    int4_stand_ins,
    int8_stand_ins,
    moe_stand_ins,
    sparse_stand_ins,
)
from tests.ascend.costs.kernels import Unit
from tests.ascend.costs.matmuls import as_the_310p_multiplies
from tests.ascend.costs.routes import kernels_of
from tests.ascend.costs.tally import Tally
from tests.emulator.memory import DEVICE, EmulatedMemory, Tag, expect, tensors_in
from tests.emulator.runtime import EmulatedDevice, Graph, Runtime

SOC_VERSIONS = {"a2": 223, "a3": 253, "310p": 202}
FUSED_ATTENTION = (
    torch.ops.npu.npu_fused_infer_attention_score.default,
    torch.ops.npu.npu_fused_infer_attention_score_v2.default,
)
# The A2's calls take few ranks too, though the engine does not use them so.
_A2_WITH_SMALL_MC2 = replace(ASCEND_A2, mc2=replace(ASCEND_A2.mc2, ranks=(2, 4)))
# Tests start each rank as a host of its own, though all are on this one.
_310P_ON_PRETENDED_HOSTS = replace(ASCEND_310P, groups_span_hosts=True)


class NpuMemory(EmulatedMemory):
    def __init__(self, chip, cann):
        super().__init__(forbidden_dtypes=[torch.bfloat16] if chip == "310p" else [])
        self.chip = chip
        self.cann = release(cann)
        self.config = SimpleNamespace(allow_internal_format=False)
        self.waiting_graph = None
        # The kernels of eager calls and of replays. A capture runs none.
        self.ran = Tally()

    @property
    def internal_formats_allowed(self):
        return self.config.allow_internal_format

    def synchronise(self, cause):
        expect(self.waiting_graph is None, "this would wait forever: a replayed graph has had no update")
        super().synchronise(cause)

    def compute(self, operator, args, kwargs):
        if self.chip == "310p":
            args = as_the_310p_multiplies(operator, args)
        return operator(*args, **kwargs)

    def _route(self, operator, args, kwargs, output):
        kernels = kernels_of(self.chip, self.cann, operator, args, kwargs, output)
        if self.capture is None:
            self.ran.add(operator, kernels)
            return
        is_legacy = any(kernel.unit is Unit.LEGACY for kernel in kernels)
        expect(not is_legacy, f"{operator} is a legacy operator, which cannot be captured")
        self.capture.kernels.add(operator, kernels)


class AclGraph(Graph):
    """Captured with `auto_dispatch_capture`, its fused attention calls hold a replay until `update`."""

    auto_dispatch_capture = False

    def __init__(self, memory):
        super().__init__(memory)
        self.kernels = Tally()

    def replay(self):
        super().replay()
        self.memory.ran.update(self.kernels)

    def _refreshable(self):
        return [kwargs for operator, _, kwargs, _ in self.calls if operator in FUSED_ATTENTION]

    def run(self):
        if self.auto_dispatch_capture and self._refreshable():
            self.memory.waiting_graph = self
        else:
            super().run()

    def update(self, cpu_update_input):
        expect(self.auto_dispatch_capture, "update needs a graph captured with auto_dispatch_capture")
        calls = self._refreshable()
        updates = cpu_update_input * len(calls) if len(cpu_update_input) == 1 else cpu_update_input
        for kwargs, update in zip(calls, updates, strict=True):
            # Like the vendor's, it passes over a key that the call was not captured with.
            kwargs.update({key: value for key, value in update.items() if key in kwargs})
        self.memory.counts["refreshes"] += len(calls)
        if self.memory.waiting_graph is self:
            self.memory.waiting_graph = None
            super().run()


class NpuRuntime(Runtime):
    def __init__(self, chip, cann):
        super().__init__(NpuMemory(chip, cann))
        self.config = self.memory.config
        self.utils = SimpleNamespace(get_cann_version=lambda: cann)
        self.jit_compile = True

    def NPUGraph(self):  # noqa: N802
        return AclGraph(self.memory)

    @contextmanager
    def graph(self, npu_graph, pool=None, auto_dispatch_capture=False):
        expect(not self.jit_compile, "operators that are compiled just in time cannot be captured")
        npu_graph.auto_dispatch_capture = auto_dispatch_capture
        with super().graph(npu_graph, pool):
            yield

    def get_soc_version(self):
        return SOC_VERSIONS[self.memory.chip]

    def set_compile_mode(self, jit_compile=False):
        self.jit_compile = jit_compile


class EmulatedNpu(EmulatedDevice, NpuDevice):
    def __init__(self, chip, cann="9.1.0", lacks=()):
        self._forced = _A2_WITH_SMALL_MC2 if chip == "a2+mc2" else None
        super().__init__(NpuRuntime(chip.removesuffix("+mc2"), cann))
        self.emulated = self.runtime.memory
        self.traced_graphs, self.caches = [], []
        self._lacks = lacks

    def start(self, config, model, forced=None):
        if config.nnodes > 1 and self.emulated.chip == "310p":
            forced = forced or _310P_ON_PRETENDED_HOSTS
        return AscendPlatform(config, model, self, forced or self._forced)

    def has_operator(self, name):
        return name not in self._lacks and super().has_operator(name)

    def communicator_name(self, group):
        return group.name

    def empty_nz(self, shape, dtype):
        return self.emulated.tag(torch.full(shape, torch.nan, dtype=dtype, device=DEVICE), Tag.NZ)

    def compile(self, method, options, cache):
        """Traces as torchair does, and then runs the traced graph in place of compiling it."""

        def keep(graph, inputs):
            self.traced_graphs.append(graph)
            return graph

        backend = aot_autograd(fw_compiler=keep, keep_inference_input_mutations=True)
        traced = torch.compile(method, backend=backend, fullgraph=True, dynamic=False)
        self.caches.append(cache)

        def launch(step):
            self.emulated.counts["launches"] += 1
            with self.emulated.untracked():
                result = traced(step)
            for tensor in tensors_in(result):
                self.emulated.tag(tensor, Tag.ND)
            return result

        return launch
