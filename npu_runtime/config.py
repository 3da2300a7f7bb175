"""model.json as one typed, validated object. docs/configuration.md describes each key."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from npu_runtime import vllm_keys
from npu_runtime.errors import ConfigError
from npu_runtime.request_limits import DEFAULT_LIMITS, RequestLimits
from npu_runtime.validation import Settings, choose_from, quote, read_json_object

logger = logging.getLogger(__name__)

_DTYPE_SPELLINGS = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "fp16": "float16",
    "half": "float16",
    "float32": "float32",
    "fp32": "float32",
    "float": "float32",
}
_Quantization = Literal["int8", "ascend", "compressed-tensors"]
_GRAPH_MODES = ("FULL_AND_PIECEWISE", "FULL", "FULL_DECODE_ONLY", "PIECEWISE", "NONE")
_MOST_RANKS = 1024
MAX_DEPTH = 15


def _refuse_nul(name: str) -> str:
    if "\0" in name:
        raise ValueError("no folder has a NUL character in its name")
    return name


_ModelName = Annotated[
    str,
    Field(min_length=1),
    AfterValidator(_refuse_nul),
    BeforeValidator(lambda model: os.fspath(model) if isinstance(model, os.PathLike) else model),
]


class CompilationConfig(Settings):
    subject = "model.json, in 'compilation_config'"
    error = ConfigError

    cudagraph_mode: str = "FULL_AND_PIECEWISE"
    cudagraph_capture_sizes: tuple[PositiveInt, ...] = ()

    @field_validator("cudagraph_mode")
    @classmethod
    def _spell_mode(cls, mode: str) -> str:
        if mode.strip().upper() not in _GRAPH_MODES:
            raise ValueError(choose_from(mode, _GRAPH_MODES))
        return mode.strip().upper()

    @property
    def wants_whole_graphs(self) -> bool:
        return self.cudagraph_mode not in ("PIECEWISE", "NONE")

    @property
    def wants_pieces(self) -> bool:
        """FULL gets them too, as in vLLM where attention cannot be captured for a mixed batch."""
        return self.cudagraph_mode not in ("FULL_DECODE_ONLY", "NONE")


class Method(NamedTuple):
    """Where a method's code is, as "module:name" in speculation/. Names, so that settings need no torch."""

    proposer: str | None = None  # takes the SpeculativeConfig, and drafts on the host
    head: str | None = None  # takes a HeadFolder, and loads the head that `model` names
    built_in_head: str | None = None  # takes the checkpoint's Weights and its Decoder


METHODS = {
    "mtp": Method(head="mtp:load_trained", built_in_head="mtp:load_built_in"),
    "eagle": Method(head="eagle:load"),
    "eagle3": Method(head="eagle:load_version_3"),
    "ngram": Method(proposer="ngram:NgramProposer"),
    "suffix": Method(proposer="suffix:SuffixProposer"),
}


class SpeculativeConfig(Settings):
    subject = "model.json, in 'speculative_config'"
    error = ConfigError

    method: str
    num_speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_DEPTH)
    model: _ModelName | None = None
    adaptive_depth: bool = True
    prompt_lookup_min: int = Field(default=2, ge=1, le=64)
    prompt_lookup_max: int = Field(default=16, ge=1, le=64)
    suffix_decoding_max_tree_depth: int = Field(default=24, ge=2, le=64)
    suffix_decoding_max_cached_requests: int = Field(default=10000, ge=0)
    suffix_decoding_max_spec_factor: float = Field(default=2, gt=0, le=64)
    suffix_decoding_min_token_prob: float = Field(default=0.1, ge=0, le=1)

    @property
    def has_head(self) -> bool:
        return METHODS[self.method].proposer is None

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
        if self.model and not method.head:
            raise ValueError(f"method {self.method!r} takes no 'model'")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("'prompt_lookup_min' must not exceed 'prompt_lookup_max'")
        return self


class EngineConfig(Settings):
    """Keys left at None get a default from the platform or the checkpoint."""

    subject = "model.json"
    error = ConfigError

    model: _ModelName
    revision: str | None = None
    download_dir: str | None = None
    hf_overrides: dict[str, Any] = Field(default_factory=dict)
    tokenizer: _ModelName | None = None
    served_model_name: tuple[str, ...] = ()
    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    special_tokens_in_messages: bool = False
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] = Field(default_factory=dict)
    platform: str = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: _Quantization | None = None
    allow_bf16_products: bool = False
    max_model_len: int | None = Field(default=None, ge=2)
    max_num_seqs: int | None = Field(default=None, ge=1)
    max_num_batched_tokens: int | None = Field(default=None, ge=1)
    max_logprobs: int = Field(default=20, ge=-1)
    block_size: int | None = Field(default=None, ge=1)
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    num_gpu_blocks_override: int | None = Field(default=None, ge=1)
    enable_prefix_caching: bool = True
    disable_sliding_window: bool = False
    enforce_eager: bool = False
    seed: int | None = None
    disable_log_stats: bool = False
    tensor_parallel_size: int = Field(default=1, ge=1, le=_MOST_RANKS)
    data_parallel_size: int = Field(default=1, ge=1, le=_MOST_RANKS)
    enable_expert_parallel: bool = False
    nnodes: int = Field(default=1, ge=1)
    master_addr: str | None = Field(default=None, min_length=1)
    master_port: int = Field(default=29501, ge=1, le=65535)
    device_ids: tuple[NonNegativeInt, ...] = ()
    compilation_config: CompilationConfig = CompilationConfig()
    speculative_config: SpeculativeConfig | None = None
    request_limits: RequestLimits = DEFAULT_LIMITS
    fallback_operators: tuple[str, ...] = ()
    check_operators: bool = True
    # The platform validates it.
    additional_config: dict[str, Any] = Field(default_factory=dict)

    @property
    def wants_graphs(self) -> bool:
        return not self.enforce_eager and self.compilation_config.cudagraph_mode != "NONE"

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def ranks_per_node(self) -> int:
        return self.world_size // self.nnodes

    @property
    def head_name(self) -> str | None:
        """The folder or hub id of a draft head that is stored apart from the model."""
        return self.speculative_config.model if self.speculative_config else None

    def with_folders(self, locate: Callable[[str], str]) -> "EngineConfig":
        """With the model's name, and that of its draft head, passed through `locate`."""
        speculation = self.speculative_config
        if speculation and speculation.model:
            speculation = speculation.model_copy(update={"model": locate(speculation.model)})
        return self.model_copy(update={"model": locate(self.model), "speculative_config": speculation})

    def on_device(self, local_rank: int) -> "EngineConfig":
        """The settings of one of this host's ranks, with its own device as the only one."""
        if self.device_ids and len(self.device_ids) != self.ranks_per_node:
            raise ConfigError(
                f"model.json: 'device_ids' has {len(self.device_ids)} devices, but this engine uses "
                f"{self.ranks_per_node} on each host"
            )
        if self.world_size == 1:
            return self
        return self.model_copy(
            update={"device_ids": (self.device_ids[local_rank] if self.device_ids else local_rank,)}
        )

    @model_validator(mode="before")
    @classmethod
    def _translate_keys(cls, keys: Any) -> Any:
        return vllm_keys.translate(keys) if isinstance(keys, dict) else keys

    @field_validator("device_ids", "fallback_operators", mode="before")
    @classmethod
    def _accept_one_or_commas(cls, value: Any) -> Any:
        return str(value).replace(",", " ").split() if isinstance(value, int | str) else value

    @field_validator("fallback_operators")
    @classmethod
    def _spell_operators(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.strip().lower() for name in names)

    @field_validator("dtype", mode="before")
    @classmethod
    def _spell_dtype(cls, dtype: Any) -> str:
        spelling = str(dtype).strip().lower()
        if spelling not in _DTYPE_SPELLINGS:
            raise ValueError(choose_from(spelling, _DTYPE_SPELLINGS))
        return _DTYPE_SPELLINGS[spelling]

    @field_validator("quantization", mode="before")
    @classmethod
    def _spell_quantization(cls, method: Any) -> str | None:
        spelling = str(method).strip().lower().replace("_", "-")
        if spelling in ("auto", "none"):
            return None
        if spelling not in get_args(_Quantization):
            raise ValueError(choose_from(spelling, get_args(_Quantization)))
        return spelling

    @model_validator(mode="after")
    def _check_batch_limits(self) -> "EngineConfig":
        sequences, tokens = self.max_num_seqs, self.max_num_batched_tokens
        if sequences and tokens and tokens < sequences:
            raise ConfigError(
                f"model.json: 'max_num_batched_tokens' ({tokens}) must be at least "
                f"'max_num_seqs' ({sequences}), since each running request takes a token in every step"
            )
        return self

    @model_validator(mode="after")
    def _check_hosts(self) -> "EngineConfig":
        if self.world_size > _MOST_RANKS:
            raise ConfigError(
                f"model.json: the parallel sizes make {self.world_size} ranks; the most is {_MOST_RANKS}"
            )
        if self.world_size % self.nnodes:
            raise ConfigError(
                f"model.json: 'nnodes' ({self.nnodes}) must divide the number of ranks ({self.world_size}), "
                "which is 'tensor_parallel_size' times 'data_parallel_size'"
            )
        if self.nnodes > 1 and not self.master_addr:
            raise ConfigError(
                "model.json: 'nnodes' needs 'master_addr', this host's address for the other hosts"
            )
        return self


def system_path(text: str) -> str:
    """A path as this process spells it. Inside Triton, file names are ASCII with escaped bytes."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def local_folder(model: str) -> Path | None:
    """None for what can be a hub id."""
    # Unlike pathlib's, these two never raise on an unknown user or an over-long name.
    folder = os.path.expanduser(system_path(model))  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return Path(folder).absolute()
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise ConfigError(f"model {quote(model)} is not a folder")
    return None


def read_config(path: Path) -> EngineConfig:
    """Reads a model.json. A relative `model` is first looked for beside the file."""

    def locate(model: str) -> str:
        beside = path.parent / system_path(model)
        return str(beside) if os.path.isdir(beside) else model  # noqa: PTH112

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                logger.warning("%s has the key %s %d times, and the last counts", path, quote(key), count)
        return dict(pairs)

    keys = read_json_object(path, object_pairs_hook=note_repeats)
    return EngineConfig.model_validate(keys).with_folders(locate)


def config_for(model: str) -> EngineConfig:
    """The settings for a command's MODEL argument: a hub id, a folder, or the path of a model.json."""
    if model.lower().endswith(".json"):
        return read_config(Path(os.path.expanduser(model)))  # noqa: PTH111
    return EngineConfig(model=model)
