"""A small model of the same vocabulary as the drafter."""

from dataclasses import replace

from torch import Tensor

from npu_runtime.cache_spec import HeadSpec, KvSpec
from npu_runtime.layers.delta_net import DeltaNetSpec
from npu_runtime.layers.latent_attention import LatentAttentionSpec
from npu_runtime.models.decoder import Decoder, States
from npu_runtime.moe.spec import MoeSpec
from npu_runtime.speculation.head_folder import HeadFolder, read_head_spec
from npu_runtime.speculation.proposer import HeadCache, HeadProposer
from npu_runtime.step import Step

_UNSUPPORTED = {DeltaNetSpec: "recurrent layers", LatentAttentionSpec: "latent attention", MoeSpec: "experts"}


class DraftModel(HeadProposer):
    """It computes every token that the model does, so a step of any depth can follow any other."""

    reads_last_layer = False

    def __init__(self, folder: HeadFolder) -> None:
        spec = read_head_spec(folder.path, is_model=True)
        for kind, name in _UNSUPPORTED.items():
            if spec.find(kind):
                raise folder.refusal(f"is a model with {name}, which a draft model may not have")
        folder.check_fit(spec, tap_width=None)
        target = folder.target
        spec = replace(spec, layers=tuple(layer.up_to(target.max_positions) for layer in spec.layers))
        self._ops = folder.weights.ops
        self._model = Decoder(folder.weights, spec, target.max_positions, target.dispatcher)
        kv = self._model.mixers[0].cache_spec
        assert isinstance(kv, KvSpec)
        self.cache_spec = HeadSpec(kv, layers=len(spec.layers))

    def draft(self, step: Step, cache: HeadCache | None) -> Tensor:
        assert cache is not None
        ops = self._ops
        token_ids = step.draft_passes[0].token_ids
        drafts = []
        for draft_pass in step.draft_passes:
            states = self._model.forward(token_ids, draft_pass, cache.layers)
            token_ids = ops.likeliest(self._model.logits(states.hidden), None)
            drafts.append(token_ids[:, None])
        return ops.fill_in(step.token_ids, ops.concat(drafts).flatten())

    def read_tokens(self, token_ids: Tensor, step: Step, cache: HeadCache | None) -> None:
        """The passes have left out the last draft, and the host may have brought other drafts than theirs."""
        assert cache is not None
        # To this model, an image is only its placeholders.
        as_text = replace(step, images=(), cos_sin=None, rotary_positions=None)
        self._model.forward(token_ids, as_text, cache.layers)

    def observe(self, step: Step, states: States, sampled: Tensor, cache: HeadCache | None) -> None:
        """It has no use for the model's states."""
