"""The A2 and A3: the fused calls of stock torch_npu."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
import torch_npu
from torch import Tensor

from npu_runtime.platforms.ascend import int4, static_int8
from npu_runtime.platforms.ascend.aclnn_attention import HEAD_MATMUL
from npu_runtime.platforms.ascend.aclnn_int8_cache import AclnnInt8Cache
from npu_runtime.platforms.ascend.aclnn_matmuls import CLAMPED_SWIGLU, SWIGLU_MATMUL, AclnnMatmuls
from npu_runtime.platforms.ascend.aclnn_sparse_attention import AclnnSparseAttention
from npu_runtime.platforms.ascend.operators import ROW_WRITE, AscendOperators
from npu_runtime.platforms.group import Group
from npu_runtime.platforms.operands import Decay, DeltaHeads, StateShape
from npu_runtime.platforms.pytorch.recurrence import DeltaInputs
from npu_runtime.platforms.pytorch.runs import equal_length_runs, join
from npu_runtime.step import SamplingBatch, Step

_CHUNK_CALL = "npu_chunk_gated_delta_rule"


class AclnnOperators(AclnnInt8Cache, AclnnSparseAttention, AclnnMatmuls):
    calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **AscendOperators.calls,
        "rotary": ("npu_mrope",),
        "write_kv": ("npu_scatter_pa_kv_cache",),
        "paged_attention": ("npu_fused_infer_attention_score",),
        "packed_attention": ("npu_fused_infer_attention_score",),
        "top_k_top_p": ("npu_top_k_top_p",),
        "latent_attention": ("npu_fused_infer_attention_score",),
        "choose_positions": ("npu_lightning_indexer", "npu_scatter_nd_update_"),
        "sparse_attention": ("npu_sparse_flash_attention",),
        "gated_delta_rule": ("npu_recurrent_gated_delta_rule",),
        "route": ("npu_moe_gating_top_k", "npu_moe_gating_top_k_softmax_v2"),
    }
    int8_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "linear": ("npu_dynamic_quant", int4.DENSE_MATMUL, *static_int8.CALLS),
        "experts": ("npu_dynamic_quant",),
    }
    int4_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "linear": (int4.DENSE_MATMUL,),
        "experts": ("npu_dynamic_quant",),
    }
    optional_calls: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "latent_attention": (HEAD_MATMUL,),
        "sparse_attention": (HEAD_MATMUL,),
        "causal_conv1d": (ROW_WRITE,),
        "gated_delta_rule": (_CHUNK_CALL,),
        "experts": (SWIGLU_MATMUL, CLAMPED_SWIGLU),
    }
    calls_from_cann: ClassVar[Mapping[str, tuple[int, int]]] = {_CHUNK_CALL: (9, 1)}
    shared_layouts = (
        frozenset({"experts", "pack_experts", "place_expert_biases", "activation_of"}),
        frozenset({"choose_positions", "write_index_keys"}),
        frozenset({"paged_attention", "latent_attention"}),
        frozenset({"gated_delta_rule", "allocate_matrices"}),
    )

    def allocate_matrices(self, shape: StateShape) -> Tensor:
        return self.zeros((shape.slots, shape.value_heads, shape.value_size, shape.key_size), self.dtype)

    def rms_norm_across(
        self, parts: Sequence[Tensor], weights: Sequence[Tensor], epsilon: float, group: Group
    ) -> list[Tensor]:
        """Each rank normalises its own features with the fused call, and then corrects the factor."""
        if group.size == 1:
            return super().rms_norm_across(parts, weights, epsilon, group)
        norms = [
            torch_npu.npu_rms_norm(part, weight, epsilon) for part, weight in zip(parts, weights, strict=True)
        ]
        # A factor is the inverse root of the mean square plus epsilon. The 310P's kernel does not give it.
        own_factors = torch.cat([factors for _, factors in norms])
        corrections = (group.sum(own_factors.pow(-2)) / group.size).rsqrt() / own_factors
        return [
            (normed * correction).to(normed.dtype)
            for (normed, _), correction in zip(norms, corrections.chunk(len(norms)), strict=True)
        ]

    def gated_delta_rule(self, heads: DeltaHeads, decay: Decay, matrices: Tensor, step: Step) -> Tensor:
        """The prefill kernel takes sequences one after another, so the rows that decode stay out of it."""
        inputs = self.delta_inputs(heads, decay, query_length=1)
        if len(inputs.query) == len(step.row_slots):
            return _recur(inputs, matrices, step.query_lens, step.row_slots)
        runs = equal_length_runs(step)
        decodes = runs.pop(0).rows.stop if runs[0].query_len == 1 + step.depth else 0
        tokens = decodes * (1 + step.depth)
        outputs = []
        if decodes:
            own = DeltaInputs(*(x[:tokens] for x in inputs))
            outputs.append(_recur(own, matrices, step.query_lens[:decodes], step.row_slots[:tokens]))
        if _CHUNK_CALL in self.avoided_calls:
            scaled = inputs._replace(query=inputs.query.float() * inputs.key.shape[2] ** -0.5)
            return join(outputs + [self.delta_rule_of(run, scaled, matrices, step) for run in runs])
        query, key, value, log_decay, beta = (x[tokens:] for x in inputs)
        slots = self.once_a_step("slots of prefills", step.state_slots, lambda: step.state_slots[decodes:])
        output, latest = torch_npu.npu_chunk_gated_delta_rule(
            query,
            key,
            value,
            beta=beta,
            g=log_decay,
            scale=key.shape[2] ** -0.5,
            initial_state=matrices.index_select(0, slots),
            actual_seq_lengths=step.query_lens[decodes:],
        )
        self.write_rows(matrices, slots, latest)
        return join([*outputs, output])

    def top_k_top_p(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        options = batch.options
        kept: Tensor = torch_npu.npu_top_k_top_p(
            logits, p=batch.top_p if options.top_p else None, k=batch.top_k if options.top_k else None
        )
        return kept


def _recur(inputs: DeltaInputs, matrices: Tensor, query_lens: Tensor, slots: Tensor) -> Tensor:
    """Token by token. The state after each token goes to that token's slot."""
    output: Tensor = torch_npu.npu_recurrent_gated_delta_rule(
        inputs.query,
        inputs.key,
        inputs.value,
        matrices,
        beta=inputs.beta,
        g=inputs.log_decay,
        scale=inputs.key.shape[2] ** -0.5,
        actual_seq_lengths=query_lens,
        ssm_state_indices=slots,
    )
    return output
