"""Gated DeltaNet: linear attention, whose memory of a sequence has a fixed size."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

from torch import Tensor

from npu_runtime.cache_spec import StateSpec
from npu_runtime.layers.mixer import Mixer, ModelConstants
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.weights import Outputs, Weights, features_of
from npu_runtime.platforms.operands import Decay, DeltaHeads, RecurrentState
from npu_runtime.step import Step


@dataclass(frozen=True)
class DeltaNetSpec:
    taps: int
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    # If set, two tensors hold the input projections, and each lists one key head's rows after another's.
    stored_by_key_head: bool = False

    def splits_over(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0


class GatedDeltaNet(Mixer[RecurrentState]):
    def __init__(self, weights: Weights, spec: DeltaNetSpec, constants: ModelConstants) -> None:
        self._ops = ops = weights.ops
        self._spec = spec
        group = weights.groups.tensor
        heads = group.share(spec.value_heads)
        keys = features_of(group.share(spec.key_heads), spec.key_size)
        values = features_of(heads, spec.value_size)
        key_width = spec.key_heads * spec.key_size
        value_width = spec.value_heads * spec.value_size
        # The convolution's channels are all queries, then all keys, then all values.
        channels = [*keys, *(key_width + row for row in keys), *(2 * key_width + row for row in values)]
        all_channels = 2 * key_width + value_width
        if spec.stored_by_key_head:
            outputs = _outputs_by_key_head(spec, group.share(spec.key_heads))
        else:
            outputs = [
                Outputs("in_proj_qkv", all_channels, channels),
                Outputs("in_proj_z", value_width, values),
                *(Outputs(name, spec.value_heads, heads) for name in ("in_proj_a", "in_proj_b")),
            ]
        self._qkv_widths = [len(keys), len(keys), len(values)]
        if weights.is_quantised(f"{outputs[0].name}.weight"):
            # An error in `a` or `b` stays in the state, so they get a float matmul of their own.
            matmuls = [(weights, outputs[:2]), (weights.in_float(), outputs[2:])]
        else:
            matmuls = [(weights.in_float(), outputs)]
        # Each input projection, with the widths of the outputs that it fuses.
        self._inputs = [
            (source.projection(fused, constants.hidden_size), [len(each.taken) for each in fused])
            for source, fused in matmuls
        ]
        taps = weights.tensor("conv1d.weight", all_channels, 1, spec.taps, part=(channels,))
        self._taps = ops.place(taps[:, 0].T.contiguous())
        log_rate = weights.exact("A_log", spec.value_heads, part=(heads,))
        bias = weights.exact("dt_bias", spec.value_heads, part=(heads,))
        self._decay = Decay(ops.place_exact(log_rate.exp()), ops.place_exact(bias))
        self._norm = RmsNorm(weights.under("norm"), spec.value_size, constants.epsilon)
        self.output = weights.partial_projection("out_proj", (constants.hidden_size, value_width), values)
        self.cache_spec = StateSpec(spec.taps, len(channels), len(heads), spec.key_size, spec.value_size)

    def mix(self, x: Tensor, cache: RecurrentState, step: Step) -> Tensor:
        ops = self._ops
        mixed, gate, a, b = [
            part
            for projection, widths in self._inputs
            for part in ops.split(projection(x, step.adapter_slots), widths)
        ]
        token_shape = (a.shape[1], self._spec.value_size)
        recalled = step.run_on_sequences(partial(self._advance_state, cache), (mixed, a, b), token_shape)
        return ops.gate(self._norm(recalled).flatten(1), gate, silu=True)

    def _advance_state(self, cache: RecurrentState, step: Step, inputs: Sequence[Tensor]) -> Tensor:
        ops = self._ops
        spec = self._spec
        mixed, a, b = inputs
        mixed = ops.causal_conv1d(mixed, self._taps, cache.window, step)
        query, key, value = ops.split(mixed, self._qkv_widths)
        query, key = (each.unflatten(1, (-1, spec.key_size)) for each in (query, key))
        heads = DeltaHeads(query, key, value.unflatten(1, (-1, spec.value_size)), a, b)
        return ops.gated_delta_rule(heads, self._decay, cache.matrices, step)


def _outputs_by_key_head(spec: DeltaNetSpec, key_heads: range) -> list[Outputs]:
    """Returns the rows of these key heads for the convolution's channels, the gate, `a` and `b`."""
    value_heads = spec.value_heads // spec.key_heads
    value_width = value_heads * spec.value_size
    query, key, value, gate = _rows(key_heads, [spec.key_size, spec.key_size, value_width, value_width])
    b, a = _rows(key_heads, [value_heads, value_heads])
    total = 2 * spec.key_heads * (spec.key_size + value_width)
    return [
        Outputs("in_proj_qkvz", total, [*query, *key, *value]),
        Outputs("in_proj_qkvz", total, gate),
        Outputs("in_proj_ba", 2 * spec.value_heads, a),
        Outputs("in_proj_ba", 2 * spec.value_heads, b),
    ]


def _rows(heads: range, widths: Sequence[int]) -> list[list[int]]:
    """Each head stores parts of these widths in turn. Returns the rows of each part, over all these heads."""
    return [
        [head * sum(widths) + row for head in heads for row in range(start, stop)]
        for start, stop in pairwise([0, *accumulate(widths)])
    ]
