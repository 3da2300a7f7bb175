"""The memory that a vision tower needs, worked out before it is loaded. The runner and `plan` share this."""

from dataclasses import dataclass

from npu_runtime.checkpoint.tower_choice import ChosenTower
from npu_runtime.platforms.traits import StepMemory, Traits
from npu_runtime.runner.limits import Limits

# The outputs that are kept have room for this many tokens, or for the largest image if that has more.
_USUAL_KEPT_TOKENS = 8192
_FLOAT32_BYTES = 4
# Attention in PyTorch holds up to three float32 tensors of this many scores.
_MOST_SCORES = 1 << 26
# No slice holds more than this many tensors of the tower's width for each patch, beside the MLP's two.
_WIDE_TENSORS = 24


@dataclass(frozen=True)
class TowerSizes:
    tower: ChosenTower
    traits: Traits
    limits: Limits

    @property
    def tokens_at_once(self) -> int:
        """A slice has twice as many patches as a step has tokens, which suits the platform's matmuls."""
        return max(2 * self.limits.max_num_batched_tokens // self.tower.spec.patches_per_token, 1)

    @property
    def kept_tokens(self) -> int:
        return max(min(self.tower.images.most_tokens, self.limits.max_model_len), _USUAL_KEPT_TOKENS)

    @property
    def weight_bytes(self) -> int:
        spec = self.tower.spec
        mergers = (1 + len(spec.deepstack)) * self.tower.kind.merger_parameters(spec)
        shared = (spec.layers * spec.layer_parameters + mergers) // self._ranks
        vectors = spec.layers * (9 * spec.hidden_size + spec.inner_size)
        vectors += (1 + len(spec.deepstack)) * (3 * spec.merged_size + spec.output_size)
        own = spec.hidden_size * (spec.frames * spec.patch_features + spec.position_side**2)
        return (shared + vectors + own) * self.traits.dtype.itemsize

    @property
    def lasting_bytes(self) -> int:
        """The weights, the kept outputs, and what the largest image holds between its slices."""
        spec = self.tower.spec
        outputs = self.kept_tokens * (1 + len(spec.deepstack)) * spec.output_size
        per_patch = spec.hidden_size + 3 * spec.hidden_size // self._ranks + spec.head_size
        return self.weight_bytes + (outputs + self._most_patches * per_patch) * self._activation_bytes

    def beside(self, step: StepMemory) -> StepMemory:
        """A slice never runs during a step, so the two share their temporary memory."""
        spec = self.tower.spec
        patches = self.tokens_at_once * spec.patches_per_token
        per_patch = _WIDE_TENSORS * spec.hidden_size + 2 * spec.inner_size + 4 * spec.patch_features
        scores = min(spec.heads * self._most_patches**2, _MOST_SCORES)
        temporary = patches * per_patch * self._activation_bytes + 3 * scores * _FLOAT32_BYTES
        return step._replace(largest=self.lasting_bytes + max(step.largest, temporary))

    @property
    def _most_patches(self) -> int:
        """Of the tiles that run together."""
        images = self.tower.images
        tokens = min(max(images.most_tile_tokens, self.tokens_at_once), images.most_tokens)
        return min(tokens, self.limits.max_model_len) * self.tower.spec.patches_per_token

    @property
    def _ranks(self) -> int:
        return self.tower.spec.ranks_sharing(self.traits.config.tensor_parallel_size)

    @property
    def _activation_bytes(self) -> int:
        return self.traits.activation_dtype.itemsize
