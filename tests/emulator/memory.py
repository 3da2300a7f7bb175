"""Host memory dressed as a device's: storage is tagged, and what a device would refuse is an error."""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from enum import Enum

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from npu_runtime.platforms.capture_rules import OperatorInterceptor, check_static

# torch takes this for the CPU, and passes the index on to the interceptor.
DEVICE = torch.device("cpu", 1)

aten = torch.ops.aten
_READS_NZ = {aten.mm.default}
_LAUNCHES_NOTHING = {aten.empty.memory_format, aten.empty_like.default, aten._unsafe_view.default}


class EmulationError(RuntimeError):
    """A real device would have refused this, hung, or given a wrong result."""


def expect(holds, message):
    if not holds:
        raise EmulationError(message)


class Tag(Enum):
    HOST = "host"
    PINNED = "pinned host"
    ND = "device, ND"
    NZ = "device, NZ"


def tensors_in(tree):
    """Several times faster than torch's `tree_leaves`, and called for every operator."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, (list, tuple)):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return []


def _bytes_of(tensor):
    """NumPy has no bfloat16."""
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


class EmulatedMemory:
    _current = threading.local()

    def __init__(self, forbidden_dtypes=()):
        self.forbidden_dtypes = set(forbidden_dtypes)
        self.counts = Counter()
        self.calls = Counter()
        self.capture = None
        self.checks_tags = True
        self.peak = None
        # The graph that was replayed last, until the host has waited for it.
        self.replaying = None
        # Copies that the host has not waited for: the pinned source, and what it held.
        self.uploads = {}
        self._modes = ExitStack()
        self._tags = WeakIdKeyDictionary()

    @classmethod
    def current(cls):
        expect(cls.current_or_none(), "this thread has not made a device current")
        return cls._current.memory

    @classmethod
    def current_or_none(cls):
        return getattr(cls._current, "memory", None)

    @contextmanager
    def active(self):
        if getattr(self._current, "memory", None) is self:
            yield
            return
        self._current.memory = self
        try:
            with self._enter_modes():
                yield
        finally:
            self._current.memory = None

    @contextmanager
    def untracked(self):
        """For torch.compile, which refuses to trace under a dispatch mode. Its temporaries have no tags."""
        self._modes.close()
        self.checks_tags = False
        try:
            yield
        finally:
            self.checks_tags = True
            self._enter_modes()

    def _enter_modes(self):
        self._modes.enter_context(_DeviceTensors(self))
        self._modes.enter_context(OperatorInterceptor(self._dispatch))
        return self._modes

    @contextmanager
    def on_the_device(self):
        """What happens inside is the device's own work, and no call from the host."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            yield

    def tag_of(self, tensor):
        return self._tags.get(tensor.untyped_storage(), Tag.HOST)

    def on_device(self, tensor):
        return self.tag_of(tensor) in (Tag.ND, Tag.NZ)

    def tag(self, tensor, tag):
        self._tags[tensor.untyped_storage()] = tag
        return tensor

    @property
    def allocated(self):
        return sum(storage.nbytes() for storage, tag in self._tags.items() if tag in (Tag.ND, Tag.NZ))

    def synchronise(self, cause):
        expect(self.capture is None, f"{cause} makes the host wait during graph capture")
        self.counts["synchronisations"] += 1
        self.replaying = None
        self.finish_uploads(list(self.uploads))

    def finish_uploads(self, sources):
        for source in sources:
            if source in self.uploads:
                with self.on_the_device():
                    unchanged = _bytes_of(source) == self.uploads.pop(source)
                expect(unchanged, "the host wrote to a staging buffer that the device may still be copying")

    def compute(self, operator, args, kwargs):
        """The device's arithmetic, for eager calls and replays alike."""
        return operator(*args, **kwargs)

    def _route(self, operator, args, kwargs, output):
        """For a device that knows which kernels a call becomes."""

    def _dispatch(self, operator, args, kwargs):
        given = tensors_in((args, kwargs))
        for_device = kwargs.get("device") == DEVICE or operator.namespace not in ("aten", "c10d")
        if not (for_device or any(map(self.on_device, given))):
            return operator(*args, **kwargs)
        if operator.namespace == "aten" and not operator.is_view:
            self._check_torch_operator(operator, args, kwargs, given)
        launches = not operator.is_view and operator not in _LAUNCHES_NOTHING
        output = self.compute(operator, args, kwargs)
        for tensor in tensors_in(output):
            if not self.on_device(tensor) and operator is not aten.copy_.default:
                self.tag(tensor, Tag.ND)
        for tensor in given + tensors_in(output):
            forbidden = tensor.dtype in self.forbidden_dtypes and self.on_device(tensor)
            expect(not forbidden, f"{operator}: this chip has no {tensor.dtype}")
        if launches:
            self._route(operator, args, kwargs, output)
            self.counts["launches"] += 1
            self.calls[operator.overloadpacket.__name__] += 1
            if self.capture is not None:
                self.capture.add(operator, args, kwargs, output)
        if self.peak is not None and launches:
            self.peak = max(self.peak, self.allocated)
        return output

    def _check_torch_operator(self, operator, args, kwargs, given):
        expect(
            operator in _READS_NZ or Tag.NZ not in map(self.tag_of, given),
            f"{operator} cannot read the NZ format",
        )
        from_host = [tensor for tensor in given if tensor.dim() and not self.on_device(tensor)]
        if from_host:
            expect(
                operator in (aten.copy_.default, aten._to_copy.default),
                f"{operator} mixes host and device tensors",
            )
            expect(self.capture is None, "a copy to or from the host cannot be captured")
            non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
            if not (non_blocking and self.tag_of(from_host[0]) is Tag.PINNED):
                self.synchronise("a copy")
            else:
                self.finish_uploads(from_host[:1])
                with self.on_the_device():
                    self.uploads[from_host[0]] = _bytes_of(from_host[0])
        try:
            check_static(operator, args)
        except RuntimeError:
            self.synchronise(operator)


class _DeviceTensors(TorchFunctionMode):
    """Makes tagged tensors answer as a device's tensors do."""

    def __init__(self, memory):
        super().__init__()
        self._memory = memory

    def __torch_function__(self, func, types, args=(), kwargs=None):
        special = func in (Tensor.cpu, Tensor.tolist, Tensor.numpy) or func == Tensor.device.__get__
        if not special or not self._memory.on_device(args[0]):
            return func(*args, **(kwargs or {}))
        if func == Tensor.device.__get__:
            return DEVICE
        expect(func is not Tensor.numpy, "NumPy cannot read device memory")
        self._memory.synchronise(f"Tensor.{func.__name__}")
        with self._memory.on_the_device():
            return func(args[0].clone())
