"""DFlash and DSpark: heads of several layers that draft a whole block in one pass.

The context passes through none of those layers. Each projects the same vector, made from the model's taps, to
its keys and values. A block's own keys and values lie in the cache only until `observe` overwrites them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from npu_runtime.cache_spec import HeadSpec, KvSpec
from npu_runtime.layers.attention import AttentionSpec
from npu_runtime.layers.mixer import ModelConstants
from npu_runtime.layers.norm import RmsNorm
from npu_runtime.layers.sparse_attention import Choice
from npu_runtime.layers.vocabulary import Embedding, LogitHead
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.models.decoder import Decoder, DecoderLayer, States
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.speculation.block_keys import BlockKeys
from npu_runtime.speculation.head_files import MASK_FILE
from npu_runtime.speculation.head_folder import HeadFolder
from npu_runtime.speculation.heads import draft_token_ids
from npu_runtime.speculation.markov import MarkovBias
from npu_runtime.speculation.proposer import HeadCache, HeadProposer
from npu_runtime.speculation.rotation import borrow_embedding
from npu_runtime.step import Step


class _Layer(NamedTuple):
    norm: RmsNorm
    body: DecoderLayer
    is_causal: bool
    window: int

    def view_of(self, step: Step) -> Step:
        causal, both_ways = step.draft_passes
        if self.is_causal:
            return causal.within(self.window)
        # All rows then see the same keys: a window before the block, and the block.
        return both_ways.within(self.window and self.window + 1 + causal.depth)


class BlockHead(HeadProposer):
    reads_last_layer = False
    # Both are set by `attach`.
    _embedding: Callable[[Tensor], Tensor]
    _logits: LogitHead

    def __init__(self, folder: HeadFolder) -> None:
        weights = folder.weights
        model = folder.target.spec
        keys = BlockKeys.read(folder.path)
        # A model's layers cannot attend in both directions, so its reader would refuse this key.
        spec = folder.read_spec({"is_causal": True} if keys.is_causal is False else None)
        _check(folder, keys, spec)
        width = spec.hidden_size
        constants = folder.constants_of(spec)
        self._ops = weights.ops
        self._turn_back = folder.turn_back
        self.taps = keys.block_taps(len(model.layers))
        self._fusion = weights.linear([Outputs.all("fc", width)], len(self.taps) * model.hidden_size)
        self._context_norm = _load_norm(weights, "hidden_norm", constants)
        self._layers = _load_layers(folder, keys, spec, constants)
        self._output_norm = _load_norm(weights, "norm", constants)
        self._mask = weights.ops.place_integers(torch.tensor([keys.mask_token_id], dtype=torch.int32))
        self._load_ends(folder, keys.draft_vocab_size or model.vocab_size, width)
        self._markov = MarkovBias(weights, keys, model.vocab_size, width) if keys.markov_rank else None
        # It only says how many drafts are worth checking, which the engine measures.
        folder.tensors.declare_idle("confidence_head.")
        folder.tensors.declare_idle("logit_head.confidence_head.")
        kv = self._layers[0].body.mixer.cache_spec
        assert isinstance(kv, KvSpec)
        self.cache_spec = HeadSpec(kv, layers=len(self._layers))

    def attach(self, model: Decoder) -> None:
        # These heads learn from the bare table, without a factor such as Granite's.
        table = replace(model.embedding, scale=1)
        self._embedding = self._own_embedding or borrow_embedding(table, self._turn_back)
        self._logits = self._own_logits or model.logits

    def draft(self, step: Step, cache: HeadCache | None) -> Tensor:
        assert cache is not None
        ops = self._ops
        block = step.draft_passes[0]
        x = self._embedding(ops.fill_in(block.token_ids, self._mask))
        residual = None
        for layer, kv in zip(self._layers, cache.layers, strict=True):
            x, residual = layer.norm.add(x, residual)
            x, residual = layer.body(x, residual, kv, layer.view_of(step), Choice())
        hidden, _ = self._output_norm.add(x, residual)
        drafts = self._choose(ops.select_rows(hidden, block.last_rows), block)
        return ops.fill_in(step.token_ids, ops.concat([each[:, None] for each in drafts]).flatten())

    def observe(self, step: Step, states: States, sampled: Tensor, cache: HeadCache | None) -> None:
        assert cache is not None
        tapped = list(map(self._turn_back, states.tapped)) if self._turn_back else states.tapped
        context = self._context_norm(self._fusion(self._ops.concat(tapped)))
        for layer, kv in zip(self._layers, cache.layers, strict=True):
            layer.body.mixer.remember(context, kv, step)

    def _choose(self, hidden: Tensor, block: Step) -> list[Tensor]:
        """For each place in the block, the drafts of all sequences."""
        ops = self._ops
        assert block.anchors is not None
        count = len(block.anchors)
        places = [slice(first, first + count) for first in range(0, len(hidden), count)]
        logits = self._logits(hidden)
        if self._markov is None:
            best = ops.likeliest(logits, self._token_ids)
            return [best[place] for place in places]
        token_ids = [block.anchors]
        for place in places:
            corrected = ops.add(logits[place], self._markov(token_ids[-1], hidden[place]))
            token_ids.append(ops.likeliest(corrected, self._token_ids))
        return token_ids[1:]

    def _load_ends(self, folder: HeadFolder, draft_vocab_size: int, width: int) -> None:
        """It borrows the model's embedding or logit head if it stores none, and the model's fits."""
        weights = folder.weights
        model = folder.target.spec
        self._own_embedding = None
        self._own_logits = None
        self._token_ids = None
        if weights.has("embed_tokens.weight") or width != model.hidden_size:
            self._own_embedding = Embedding.load(weights, "embed_tokens.weight", (model.vocab_size, width))
        shape = (draft_vocab_size, width)
        if weights.has("lm_head.weight") or shape != (model.vocab_size, model.hidden_size):
            self._own_logits = LogitHead.load(weights, "lm_head.weight", shape)
            self._token_ids = draft_token_ids(weights, draft_vocab_size, model.vocab_size)
        elif folder.turn_back:
            raise folder.refusal("borrows the model's logit head, which QuaRot has changed beyond recovery")


def _check(folder: HeadFolder, keys: BlockKeys, spec: DecoderSpec) -> None:
    folder.check_fit(spec, keys.target_hidden_size or spec.hidden_size)
    if keys.mask_token_id >= spec.vocab_size:
        raise folder.refusal(f"has the mask token {keys.mask_token_id}, but only {spec.vocab_size} tokens")
    if (folder.path / MASK_FILE).exists():
        raise folder.refusal(f"has a mask embedding of its own in {MASK_FILE}, which is not supported")
    if keys.use_swa and not (keys.swa_window_size or keys.sliding_window):
        raise folder.refusal("sets 'use_swa', but neither 'swa_window_size' nor 'sliding_window'")


def _load_layers(
    folder: HeadFolder, keys: BlockKeys, spec: DecoderSpec, constants: ModelConstants
) -> list[_Layer]:
    target = folder.target
    all_slide = keys.use_swa and not any(layer.window for layer in spec.layers)
    layers = []
    for index, layer in enumerate(spec.layers):
        assert isinstance(layer.mixer, AttentionSpec)
        weights = folder.weights.under(f"layers.{index}")
        # `view_of` applies the window, since that may depend on the block's length.
        plain = layer._replace(mixer=replace(layer.mixer, qk_norm=True, window=0))
        body = DecoderLayer(weights, plain, constants, target.dispatcher, spec.hidden_size)
        window = 0
        if layer.window or all_slide:
            window = keys.swa_window_size or keys.sliding_window or layer.window
        norm = _load_norm(weights, "input_layernorm", constants)
        is_causal = keys.is_causal_layer(is_named_sliding=layer.window > 0)
        layers.append(_Layer(norm, body, is_causal, window if window < target.max_positions else 0))
    return layers


def _load_norm(weights: Weights, name: str, constants: ModelConstants) -> RmsNorm:
    return RmsNorm(weights.under(name), constants.hidden_size, constants.epsilon)
