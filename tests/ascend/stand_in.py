"""Registers CPU arithmetic behind torch_npu's real schemas, with the checks that every operator shares."""

from contextlib import contextmanager

import torch
import torch_npu  # noqa: F401
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.emulator.memory import EmulatedMemory, EmulationError, Tag, expect, tensors_in

A2_A3, P310 = {"a2", "a3"}, {"310p"}
EVERY_CHIP = A2_A3 | P310
HALF = (torch.float16, torch.bfloat16)
FLOAT = (*HALF, torch.float32)

# Releases differ in what they call the first argument.
_ALIASES = {"self": "x", "input": "x"}
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("npu", "atb", "air")}
# By operator: the files of CANN's source that its stand-in follows.
SOURCES = {}
# By operator: a function of (args, kwargs) that reads no tensor's values, so it also takes meta tensors.
LIMITS = {}


class NotModelledError(EmulationError):
    """CANN may well take this call, but the stand-in has no arithmetic for it."""


def modelled(holds, what):
    if not holds:
        raise NotModelledError(f"not modelled: {what}")


def if_installed(name):
    """The operator called `namespace::name`, or None where this release of torch_npu lacks it."""
    namespace, name = name.split("::")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return packet and packet.default


def chip():
    return EmulatedMemory.current().chip


def cann():
    return EmulatedMemory.current().cann


def floats():
    return (torch.float16, torch.float32) if chip() == "310p" else FLOAT


def named_arguments(operator, args, kwargs):
    """All arguments of a call, by their names in the schema. Those left out have their defaults."""
    schema = {_ALIASES.get(each.name, each.name): each.default_value for each in operator._schema.arguments}
    return schema | dict(zip(schema, args, strict=False)) | kwargs


def _parameters(function):
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _call(function, operator, args, kwargs):
    named = named_arguments(operator, args, kwargs)
    return function(**{name: named[name] for name in _parameters(function)})


@contextmanager
def _blaming(operator):
    try:
        yield
    except EmulationError as error:
        raise type(error)(f"{operator}: {error}") from None


def stand_in(
    operator,
    chips,
    source="",
    limits=lambda: None,
    on_host=(),
    in_nz=(),
    any_format=(),
    contiguous=(),
    meta_needs=(),
    meta_refuses=(),
    unmodelled_chips=(),
):
    """`limits` checks shapes, dtypes and host arguments, and the decorated function does the arithmetic.

    Both get, by name, the schema's arguments that they list. An argument that neither lists is not
    modelled. An `operator` of None, as `if_installed` may give, registers nothing.
    """
    if operator is None:
        return lambda function: function

    def register(function):
        known = {*_parameters(function), *_parameters(limits)}
        names = list(named_arguments(operator, (), {}))

        def check_limits(args, kwargs):
            memory = EmulatedMemory.current()
            given = dict(zip(names, args, strict=False)) | kwargs
            with _blaming(operator):
                modelled(memory.chip not in unmodelled_chips, f"its form for the {memory.chip}")
                expect(memory.chip in chips, f"the {memory.chip} does not have this operator")
                modelled(given.keys() <= known, ", ".join(sorted(given.keys() - known)))
                for name, value in given.items():
                    if isinstance(value, Tensor):
                        _check_tensor(memory, name, value)
                _call(limits, operator, args, kwargs)

        def kernel(*args, **kwargs):
            check_limits(args, kwargs)
            with _blaming(operator):
                output = _call(function, operator, args, kwargs)
            given = dict(zip(names, args, strict=False)) | kwargs
            if all(given.get(name) is not None for name in meta_needs) and given.keys().isdisjoint(
                meta_refuses
            ):
                _compare_with_meta(operator, args, kwargs, output)
            return output

        def _check_tensor(memory, name, tensor):
            expect(name not in contiguous or tensor.is_contiguous(), f"{name} must be contiguous")
            tags = [Tag.HOST, Tag.PINNED] if name in on_host else [Tag.NZ] if name in in_nz else [Tag.ND]
            if memory.checks_tags and memory.tag_of(tensor) not in tags + [Tag.NZ] * (name in any_format):
                raise EmulationError(
                    f"{name} is in {memory.tag_of(tensor).value} memory, not {tags[0].value}"
                )

        SOURCES[operator] = source
        LIMITS[operator] = check_limits
        _libraries[operator.namespace].impl(operator, kernel, "CPU", allow_override=True)
        return function

    return register


def _compare_with_meta(operator, args, kwargs, output):
    """The vendor's own shape inference is the judge of the stand-in's outputs."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Meta"):
        return
    meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    theirs, ours = (
        [(tensor.shape, tensor.dtype) for tensor in tensors_in(each)]
        for each in (operator(*meta_args, **meta_kwargs), output)
    )
    expect(ours == theirs, f"{operator} gives {ours} here, and {theirs} by its Meta kernel")


def same_dtype(allowed, *tensors):
    dtypes = {tensor.dtype for tensor in tensors}
    expect(len(dtypes) == 1 and dtypes <= set(allowed), f"expected one of {allowed} throughout, got {dtypes}")


def within(values, end, what):
    expect(bool(((values >= 0) & (values < end)).all()), f"{what} is outside 0 to {end - 1}")


def written_slots(slots, cache_slots):
    """Which tokens a write to the KV cache keeps, and their slots. Every kernel skips a negative slot."""
    kept = slots >= 0
    within(slots[kept], cache_slots, "a slot")
    return kept, slots[kept].long()


def attention(query, key, value, bias, scale):
    """One sequence: [Q, heads, D] over [L, kv_heads, D], with an additive [Q, L] bias or None."""
    query, key, value = (tensor.transpose(0, 1) for tensor in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(
        query.float(), key.float(), value.float(), bias, scale=scale, enable_gqa=True
    )
    return output.transpose(0, 1).to(query.dtype)


def causal_bias(queries, context):
    """Aligned at the end: the last query sees every key."""
    return torch.full((queries, context), -torch.inf).triu(context - queries + 1)


def band_bias(queries, context, earlier_keys):
    """As `causal_bias`, but a query sees only its own key and this many before it."""
    behind = torch.full((queries, context), -torch.inf).tril(context - queries - earlier_keys - 1)
    return causal_bias(queries, context) + behind


def paged(cache, blocks, length):
    """A sequence's first `length` rows of a [blocks, block_size, ...] cache."""
    needed = -(-length // cache.shape[1])
    expect(0 < needed <= len(blocks), f"a context of {length} tokens does not fit its block table")
    within(blocks[:needed], len(cache), "a block id")
    return cache[blocks[:needed].long()].flatten(0, 1)[:length]
