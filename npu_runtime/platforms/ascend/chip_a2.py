"""The Atlas A2 (910B)."""

import torch

from npu_runtime.platforms.ascend.chip import Chip, Mc2Limits
from npu_runtime.platforms.traits import UNLIMITED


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
    block_sizes=(128, 256, 384, 512),
    max_block_elements=512 * 512,
    max_head_size=512,
    max_context=262144,
    expert_width_step=1,
    attention_operators=frozenset({"paged_attention", "latent_attention"}),
    lengths_on_host=True,
    fuses_delta_rule=True,
    fuses_top_k=True,
    default_max_num_seqs=256,
    usual_memory=64 << 30,
    cache_share=1,
    copies_tied_head=False,
    # Of 2048, with the rest left to the runtime.
    graph_streams=1800,
    graphs_from_cann=(0, 0),
    graphs_with_collectives=UNLIMITED,
    has_all_to_all=False,
    mc2=Mc2Limits(
        # Within one server of eight, it gains nothing.
        ranks=(16, 32, 64, 128, 256),
        tokens_per_rank=256,
        hidden_sizes=range(32, 7169, 32),
        experts_per_rank=24,
        algorithm="fullmesh",
        sends_weights=True,
    ),
)
