"""The Atlas A2 (910B)."""

import torch

from npu_runtime.platforms.ascend.chip import Chip, Mc2Limits
from npu_runtime.platforms.ascend.weight_formats import FORMATS_A2_A3
from npu_runtime.platforms.traits import UNLIMITED, PeakRates


def _operators() -> type:
    from npu_runtime.platforms.ascend.aclnn_operators import AclnnOperators

    return AclnnOperators


def _torchair_operators() -> type:
    from npu_runtime.platforms.ascend.torchair_operators import TorchairOperators

    return TorchairOperators


ASCEND_A2 = Chip(
    name="ascend_a2",
    soc_versions=range(220, 226),
    operators=_operators,
    torchair_operators=_torchair_operators,
    dtypes=(torch.bfloat16, torch.float16),
    weight_formats=FORMATS_A2_A3,
    block_sizes=(128, 256, 384, 512),
    max_block_elements=512 * 512,
    max_head_size=512,
    max_query_width=UNLIMITED,
    max_sequences=4096,
    max_context=262144,
    expert_count_step=1,
    expert_width_step=1,
    expert_hidden_step=1,
    attention_operators=frozenset({"paged_attention", "latent_attention"}),
    lengths_on_host=True,
    fuses_delta_rule=True,
    has_nz_cache=False,
    has_int8_cache=True,
    takes_sinks=True,
    default_max_num_seqs=256,
    # What torch_npu reports of the 64 GB.
    usual_memory=61 << 30,
    # Of the fastest variant, from the device profiles of Huawei's msmodeling. One die of an A3 has the same.
    peak_rates=PeakRates(1.6e12, 376e12, 752e12),
    cache_share=1,
    copies_tied_head=False,
    # Of 2,038, with the rest left to the runtime.
    graph_streams=1800,
    graphs_from_cann=(0, 0),
    graph_events=UNLIMITED,
    has_vector_collectives=True,
    caches_collectives=False,
    groups_span_hosts=True,
    has_all_to_all=False,
    mc2=Mc2Limits(
        # Within one server of eight, it gains nothing.
        ranks=(16, 32, 64, 128, 256),
        tokens_per_rank=256,
        hidden_sizes=range(32, 7169, 32),
        experts=512,
        experts_per_rank=24,
        algorithm="fullmesh",
    ),
)
