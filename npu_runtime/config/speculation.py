"""`speculative_config`: how tokens are guessed. docs/speculation.md describes each key."""

from enum import Enum, auto
from typing import NamedTuple

from pydantic import Field, field_validator, model_validator

from npu_runtime.config.paths import PathText
from npu_runtime.errors import ConfigError
from npu_runtime.validation import Settings, choose_from

MAX_DEPTH = 15
USUAL_HEAD_DEPTH = 3
AUTO = "auto"


class Drafting(Enum):
    """How a head makes the drafts of a step."""

    FROM_STATES = auto()  # a pass for each, which pairs a token with the model's state at the position before
    FROM_TOKENS = auto()  # a pass for each, by a model of its own
    IN_A_BLOCK = auto()  # one pass for all


class Method(NamedTuple):
    """Where a method's code is, as "module:name" in speculation/. Names, so that settings need no torch."""

    proposer: str | None = None  # takes the SpeculativeConfig, and drafts on the host
    head: str | None = None  # takes a HeadFolder, and loads the head that `model` names
    built_in_head: str | None = None  # takes the checkpoint's Weights and its Decoder
    drafting: Drafting = Drafting.FROM_STATES


METHODS = {
    # Once the checkpoint is known, speculation/auto.py adds a head to this lookup.
    AUTO: Method(proposer="suffix:SuffixProposer"),
    "mtp": Method(head="trained:load", built_in_head="mtp:load_built_in"),
    "eagle": Method(head="eagle:load"),
    "eagle3": Method(head="eagle:load_version_3"),
    "dflash": Method(head="block_head:BlockHead", drafting=Drafting.IN_A_BLOCK),
    "dspark": Method(head="block_head:BlockHead", drafting=Drafting.IN_A_BLOCK),
    "draft_model": Method(head="draft_model:DraftModel", drafting=Drafting.FROM_TOKENS),
    "ngram": Method(proposer="ngram:NgramProposer"),
    "suffix": Method(proposer="suffix:SuffixProposer"),
}


class SpeculativeConfig(Settings):
    subject = "model.json, in 'speculative_config'"
    error = ConfigError

    method: str
    num_speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_DEPTH)
    model: PathText | None = None
    adaptive_depth: bool = True
    prompt_lookup_min: int = Field(default=2, ge=1, le=64)
    prompt_lookup_max: int = Field(default=16, ge=1, le=64)
    suffix_decoding_max_tree_depth: int = Field(default=24, ge=2, le=64)
    suffix_decoding_max_cached_requests: int = Field(default=10000, ge=0)
    suffix_decoding_max_spec_factor: float = Field(default=MAX_DEPTH, gt=0, le=64)
    suffix_decoding_min_token_prob: float = Field(default=0.1, ge=0, le=1)

    @property
    def has_head(self) -> bool:
        return METHODS[self.method].proposer is None

    @property
    def lookup(self) -> str | None:
        """Where the code is that drafts on the host."""
        return METHODS[self.method].proposer

    @property
    def most_head_drafts(self) -> int:
        """Each costs a pass of the head. Beside a lookup, the deepest steps are left to that lookup."""
        if not self.has_head:
            return 0
        asked = self.num_speculative_tokens or USUAL_HEAD_DEPTH
        return min(asked, USUAL_HEAD_DEPTH) if self.lookup and self.adaptive_depth else asked

    @property
    def drafting(self) -> Drafting:
        return METHODS[self.method].drafting

    @property
    def most_head_passes(self) -> int:
        """In one step. A draft model also goes over the tokens that the step verifies."""
        if self.drafting is Drafting.IN_A_BLOCK:
            return 1
        return self.most_head_drafts + (self.drafting is Drafting.FROM_TOKENS)

    @property
    def most_head_layers(self) -> int:
        """Over all passes of one step."""
        return self.most_head_passes

    @field_validator("method")
    @classmethod
    def _spell_method(cls, method: str) -> str:
        # vLLM also names MTP after the model, as in "deepseek_mtp".
        spelling = "mtp" if method.strip().lower().endswith("_mtp") else method.strip().lower()
        if spelling not in METHODS:
            raise ValueError(choose_from(spelling, METHODS))
        return spelling

    @model_validator(mode="after")
    def _check_method(self) -> "SpeculativeConfig":
        method = METHODS[self.method]
        if not (self.model or method.proposer or method.built_in_head):
            raise ValueError(f"method {self.method!r} needs 'model', the head's folder or Hugging Face id")
        if self.model and not method.head and self.method != AUTO:
            raise ValueError(f"method {self.method!r} takes no 'model'")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("'prompt_lookup_min' must not exceed 'prompt_lookup_max'")
        return self


class KnownHead(SpeculativeConfig):
    """What the settings become once the head's config.json has been read. `method` is the head's kind."""

    has_lookup: bool = False  # whether the method was `auto`
    head_layers: int = 1
    # For a head that drafts a block: how many drafts that holds, and whether its first row makes one.
    block_drafts: int = 0
    anchor_drafts: bool = False

    @property
    def lookup(self) -> str | None:
        return METHODS[AUTO].proposer if self.has_lookup else None

    @property
    def most_head_drafts(self) -> int:
        if self.block_drafts:
            return min(self.num_speculative_tokens or MAX_DEPTH, self.block_drafts)
        return super().most_head_drafts

    @property
    def most_head_layers(self) -> int:
        return self.most_head_passes * self.head_layers
