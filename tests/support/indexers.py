"""Indexers for random checkpoints, whose choice no rounding can tip.

Among a random indexer's scores, some always nearly tie, and with few chosen positions another choice gives
quite different logits. So for tests in 16 bits, the scores depend only on the distance between query and key.
Each layer chooses a stretch of positions that lies another distance back.
"""

import math

import torch

_PENALTY = 50
_SHIFTS = 3


def make_decisive(model, spare_feature):
    """No layer may write to `spare_feature` of the residual stream. It becomes a positive constant."""
    config = model.config
    model.get_input_embeddings().weight.data[:, spare_feature] = 1
    frequencies = model.model.rotary_emb.inv_freq.tolist()
    middle = (config.index_topk - 1) / 2 + 0.25
    # One pair's cosine peaks at the stretch. A slow pair's sine outweighs all its later peaks.
    peaked = _fastest_pair(frequencies, below=math.pi / 2 / (middle + _SHIFTS - 0.75))
    slow = _fastest_pair(frequencies, below=math.pi / config.max_position_embeddings)
    for index, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        if attention.indexer is None:
            continue
        layer.input_layernorm.weight.data[spare_feature] = 1
        attention.q_a_proj.weight.data[0] = torch.eye(config.hidden_size)[spare_feature]
        attention.q_a_layernorm.weight.data[0] = 1
        for parameter in attention.indexer.parameters():
            parameter.data.zero_()
        peak = middle + index % _SHIFTS
        trough = peak + math.pi / frequencies[peaked]
        _set_head(attention.indexer, 0, peaked, -frequencies[peaked] * peak)
        _set_head(attention.indexer, 1, slow, -frequencies[slow] * trough - math.pi / 2)
        attention.indexer.weights_proj.weight.data[:2, spare_feature] = torch.tensor([1, -_PENALTY])


def _fastest_pair(frequencies, below):
    return next(pair for pair, frequency in enumerate(frequencies) if frequency < below)


def _set_head(indexer, head, pair, phase):
    """The head's product with a key becomes cos(distance * the pair's frequency + phase)."""
    config = indexer.config
    is_interleaved = config.model_type == "glm_moe_dsa"
    features = [2 * pair, 2 * pair + 1] if is_interleaved else [pair, pair + config.qk_rope_head_dim // 2]
    indexer.k_norm.bias.data[features[0]] = 1
    rows = indexer.wq_b.weight.data.unflatten(0, (config.index_n_heads, -1))[head]
    rows[features, 0] = torch.tensor([math.cos(phase), math.sin(phase)])
