"""The bytes of the vendor's calls that touch only a part of their tensors, by the values in others.

Tokens are spread evenly over the experts. A padding row takes experts as a real one does, unless a mask
keeps it out, and its context is its own tokens. A call that is not listed here moves all of its tensors.
"""

import torch
from torch import Tensor

from npu_runtime.diagnostics.needs import chosen_share
from tests.ascend.costs.kernels import size_of
from tests.ascend.int8_cache_stand_ins import BY_TOKEN_AND_HEAD_IN_BLOCKS
from tests.ascend.stand_in import named_arguments
from tests.emulator.memory import tensors_in

OUTPUT = "the output"


class Touched:
    """Takes the calls of one step in order, since a grouped matmul's rows are those of the last routing."""

    def __init__(self, load, replicas, routing):
        self._load = load
        self._streams = load.streams_of_busiest(replicas)
        self._routing = routing
        self._queries = 1 + load.depth
        self._routed_tokens = 0
        self._grouped_rows = 0

    def kernels(self, call, depth):
        """Those of the call, with the bytes that it touches. `depth` is None outside a layer."""
        rule = _RULES.get(call.operator.overloadpacket.__name__)
        if rule is None:
            return call.kernels
        self._queries = 1 + (self._load.depth if depth is None else depth)
        named = named_arguments(call.operator, call.args, call.kwargs)
        given = tensors_in(named)
        named[OUTPUT] = [each for each in tensors_in(call.output) if not any(each is own for own in given)]
        shares = rule(self, named)
        touched = sum(shares.get(name, 1) * size_of(*tensors_in(value)) for name, value in named.items())
        # The kernels before the call's own are copies of its arguments, which stay whole.
        *copies, own = call.kernels
        return [*copies, own._replace(bytes=round(touched))]

    # Each rule gives the share that is touched of each argument that is not touched once and whole.

    def _attention(self, named):
        table = named["block_table"]
        if table is None:
            return {}
        caches = [name for name in ("key_cache", "value_cache") if name in named] or [
            "key",
            "value",
            "key_rope",
        ]
        keys = named[caches[0]]
        # ATB's caches are [blocks, width / 16, block size, 16].
        block_size = named.get("block_size") or keys.shape[2]
        real = min(self._streams, len(table))
        tokens = real * (self._load.context - 1) + len(table) * self._queries
        is_int8 = keys.dtype == torch.int8
        if is_int8:
            # Each query is a row of its own, and reads its whole context.
            real = min(self._streams * self._queries, len(table))
            tokens = real * (self._load.context - 1) + len(table)
        if is_int8 and named["key_antiquant_mode"] == BY_TOKEN_AND_HEAD_IN_BLOCKS:
            caches += ["key_antiquant_scale", "value_antiquant_scale"]
        shares = dict.fromkeys(caches, tokens / (len(keys) * block_size))
        if named[caches[1]] is keys:
            # A latent is both key and value.
            shares[caches[1]] = 0
        # Of a causal mask, each query reads one row.
        masks = {
            name: min(len(table) * self._queries / mask.shape[-2], 1)
            for name in ("atten_mask", "mask")
            if isinstance(mask := named.get(name), Tensor)
        }
        return shares | masks | {"block_table": tokens / block_size / table.numel()}

    def _paged_share(self, named, most_keys):
        """Of the cache and of the block table, if each sequence reads its keys once."""
        table = named["block_table"]
        real = min(self._streams, len(table))
        tokens = real * min(self._load.context - 1, most_keys) + len(table) * self._queries
        blocks, block_size = named["key"].shape[:2]
        return tokens / (blocks * block_size), tokens / block_size / table.numel()

    def _indexer(self, named):
        of_cache, of_table = self._paged_share(named, self._load.context)
        return {"key": of_cache, "block_table": of_table}

    def _sparse_attention(self, named):
        """The kernel gathers the keys of each query by itself, and takes the latents as values too."""
        of_cache, of_table = self._paged_share(named, named["sparse_indices"].shape[-1])
        return dict.fromkeys(("key", "key_rope"), of_cache * self._queries) | {
            "value": 0,
            "block_table": of_table,
        }

    def _cache_write(self, named):
        return {
            "key_cache": named["key"].numel() / named["key_cache"].numel(),
            "value_cache": named["value"].numel() / named["value_cache"].numel(),
        }

    def _latent_cache_write(self, named):
        share = named["kv"].numel() / (named["k_cache"].numel() + named["ckv_cache"].numel())
        return {"k_cache": share, "ckv_cache": share}

    def _recurrent_rule(self, named):
        """Reads each sequence's state once, and writes it after each token."""
        return {"state": (len(named["actual_seq_lengths"]) + len(named["query"])) / len(named["state"])}

    def _sort_by_expert(self, named):
        self._routed_tokens = len(named["x"])
        return {}

    def _dispatch(self, named):
        """Its outputs have room for every token of every rank, and only the rows that arrive are written."""
        ranks = named["ep_world_size"]
        self._routed_tokens = len(named["x"]) * ranks
        if named["x_active_mask"] is not None:
            self._routed_tokens = min(self._routed_tokens, self._load.streams * self._queries)
        self._grouped_rows = self._routed_tokens * self._routing.top_k / ranks
        return {OUTPUT: self._grouped_rows / len(named[OUTPUT][0])}

    def _combine(self, named):
        share = self._grouped_rows / len(named["expand_x"])
        return dict.fromkeys(("expand_x", "assist_info_for_combine", "expand_scales"), share)

    def _grouped_matmul(self, named):
        """Skips the experts without rows, and the rows past the last group."""
        (stack,) = tensors_in(named.get("weight", named.get("quantized_weight")))
        if len(stack) == 1:
            # The 310P's int8 projection, which is one group of all rows.
            return {}
        self._grouped_rows = self._routed_tokens * self._routing.top_k * len(stack) / self._routing.experts
        by_expert = (
            "weight",
            "quantized_weight",
            "scale",
            "weight_scale",
            "antiquant_scale",
            "antiquant_offset",
            "bias",
        )
        by_row = ("x", "per_token_scale", "x_scale", OUTPUT)
        rows = len(tensors_in(named["x"])[0])
        experts_share = chosen_share(self._routing, self._routed_tokens)
        return dict.fromkeys(by_expert, experts_share) | dict.fromkeys(by_row, self._grouped_rows / rows)

    def _grouped_activation(self, named):
        if named["group_index"] is None:
            return {}
        return dict.fromkeys(("x", "activation_scale", OUTPUT), self._grouped_rows / len(named["x"]))


_RULES = {
    "npu_fused_infer_attention_score": Touched._attention,
    "npu_fused_infer_attention_score_v2": Touched._attention,
    "_npu_paged_attention": Touched._attention,
    "_npu_paged_attention_splitfuse": Touched._attention,
    "_npu_paged_attention_splitfuse_v2": Touched._attention,
    "npu_lightning_indexer": Touched._indexer,
    "npu_sparse_flash_attention": Touched._sparse_attention,
    "npu_scatter_pa_kv_cache": Touched._cache_write,
    "_npu_reshape_and_cache": Touched._cache_write,
    "npu_kv_rmsnorm_rope_cache": Touched._latent_cache_write,
    "npu_kv_rmsnorm_rope_cache_v2": Touched._latent_cache_write,
    "npu_recurrent_gated_delta_rule": Touched._recurrent_rule,
    "npu_moe_init_routing_v2": Touched._sort_by_expert,
    "npu_moe_distribute_dispatch_v2": Touched._dispatch,
    "npu_moe_distribute_combine_v2": Touched._combine,
    "npu_grouped_matmul": Touched._grouped_matmul,
    "npu_grouped_matmul_swiglu_quant": Touched._grouped_matmul,
    "npu_grouped_matmul_swiglu_quant_v2": Touched._grouped_matmul,
    "npu_quant_grouped_matmul_dequant": Touched._grouped_matmul,
    "npu_dequant_swiglu_quant": Touched._grouped_activation,
}
