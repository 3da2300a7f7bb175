"""EngineConfig, which has a field for each key of model.json."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from pydantic import Field, JsonValue, NonNegativeInt, field_validator, model_validator

from npu_runtime.config import spellings, vllm_keys
from npu_runtime.config.compilation import CompilationConfig
from npu_runtime.config.paths import PathText
from npu_runtime.config.speculation import SpeculativeConfig
from npu_runtime.errors import ConfigError
from npu_runtime.request_limits import DEFAULT_LIMITS, RequestLimits
from npu_runtime.validation import Settings, choose_from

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
_MOST_RANKS = 1024
# Any other value of `generation_config` is a folder.
_GENERATION_CONFIG_WORDS = ("auto", "vllm")
_OPTIONAL_TEXTS = (
    "revision",
    "download_dir",
    "tokenizer",
    "tokenizer_revision",
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
)


class EngineConfig(Settings):
    """Keys left at None get a default from the platform or the checkpoint.

    Each field is a key of model.json and a flag, whose help text is the field's description.
    """

    subject = "model.json"
    error = ConfigError

    # The checkpoint
    model: PathText = Field(description="a Hugging Face id or a folder")
    revision: PathText | None = Field(default=None, description="a branch, tag or commit on the hub")
    download_dir: PathText | None = Field(default=None, description="replaces the hub's cache folder")
    hf_overrides: dict[str, JsonValue] = Field(
        default_factory=dict, description="replaces keys of config.json"
    )
    tokenizer: PathText | None = Field(
        default=None, description="a Hugging Face id or a folder to take the tokenizer from"
    )
    tokenizer_revision: PathText | None = Field(
        default=None, description="the tokenizer's branch, tag or commit; default: the model's revision"
    )

    # Chat
    served_model_name: tuple[str, ...] = Field(default=(), description="more names at the gateway")
    chat_template: PathText | None = Field(default=None, description="a template's file, or its text")
    tool_call_parser: str | None = Field(
        default=None, description="the format of tool calls; default: recognised from the chat template"
    )
    reasoning_parser: str | None = Field(
        default=None, description="the format of reasoning; default: recognised from the chat template"
    )
    special_tokens_in_messages: bool = Field(
        default=False, description="reads special tokens in a user's or a tool's message as tokens, not text"
    )
    generation_config: PathText = Field(
        default="auto",
        description="the source of sampling defaults: auto for the checkpoint, vllm for none, or a folder",
    )
    override_generation_config: dict[str, Any] = Field(
        default_factory=dict, description="replaces sampling defaults of generation_config.json"
    )
    default_chat_template_kwargs: dict[str, JsonValue] = Field(
        default_factory=dict, description="variables for the chat template, which a request may override"
    )

    # Precision
    platform: str = Field(
        default="auto", description="ascend_a2, ascend_a3, ascend_310p, cuda, cpu or reference"
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        default="auto", description="the weights' type: bfloat16, float16 or float32"
    )
    quantization: _Quantization | None = Field(
        default=None, description="int8 quantises at load; ascend and compressed-tensors name a stored format"
    )
    allow_bf16_products: bool = Field(
        default=False, description="rounds the inputs of matmuls to bfloat16, for speed on AMD Zen 4"
    )

    # Batches and the cache
    max_model_len: int | None = Field(
        default=None, ge=2, description="the most tokens in a prompt and its answer, such as 8192 or 32K"
    )
    max_num_seqs: int | None = Field(default=None, ge=1, description="requests that run at once")
    max_num_batched_tokens: int | None = Field(default=None, ge=1, description="tokens in one step")
    max_logprobs: int = Field(
        default=20, ge=-1, description="the largest logprobs of a request, or -1 for the whole vocabulary"
    )
    block_size: int | None = Field(default=None, ge=1, description="tokens in a cache block")
    gpu_memory_utilization: float | None = Field(
        default=None, gt=0, le=1, description="the share of memory for the weights, a step and the KV cache"
    )
    num_gpu_blocks_override: int | None = Field(
        default=None, ge=1, description="sets the number of cache blocks, and skips the profile run"
    )
    enable_prefix_caching: bool = Field(default=True, description="reuses the cache of earlier prompts")
    disable_sliding_window: bool = Field(
        default=False, description="limits the context to the window, and runs all layers as full attention"
    )
    enforce_eager: bool = Field(default=False, description="captures no graphs")
    seed: int | None = Field(default=None, description="seeds the requests that have no seed of their own")
    disable_log_stats: bool = Field(default=False, description="publishes no metrics")

    # Devices
    tensor_parallel_size: int = Field(
        default=1, ge=1, le=_MOST_RANKS, description="devices that share each layer"
    )
    data_parallel_size: int = Field(
        default=1, ge=1, le=_MOST_RANKS, description="replicas, each with its own batch and cache"
    )
    enable_expert_parallel: bool = Field(default=False, description="shares whole experts out to the ranks")
    nnodes: int = Field(default=1, ge=1, description="hosts that the ranks are spread over")
    master_addr: str | None = Field(
        default=None, min_length=1, description="this host's address for the other hosts"
    )
    master_port: int = Field(default=29501, ge=1, le=65535, description="the port for the other hosts")
    device_ids: tuple[NonNegativeInt, ...] = Field(
        default=(), description="the devices to use, counted among the visible ones"
    )

    compilation_config: CompilationConfig = Field(
        default=CompilationConfig(), description="which steps are captured as graphs"
    )
    speculative_config: SpeculativeConfig | None = Field(
        default=None, description="guesses tokens, and checks several at a time"
    )
    request_limits: RequestLimits = Field(default=DEFAULT_LIMITS, description="what one request may ask")
    fallback_operators: tuple[str, ...] = Field(default=(), description="operators to run in plain PyTorch")
    check_operators: bool = Field(default=True, description="tries each fused operator before the load")
    # The platform validates it.
    additional_config: dict[str, Any] = Field(default_factory=dict, description="settings of one platform")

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

    def with_paths(self, resolve: Callable[[str, str], str]) -> "EngineConfig":
        """With each value that may be a path replaced by `resolve(key, value)`."""
        keys = ["model", "tokenizer", "download_dir", "chat_template"]
        if self.generation_config not in _GENERATION_CONFIG_WORDS:
            keys.append("generation_config")
        update: dict[str, Any] = {key: resolve(key, text) for key in keys if (text := getattr(self, key))}
        if self.speculative_config and self.head_name:
            head = resolve("speculative_config.model", self.head_name)
            update["speculative_config"] = self.speculative_config.model_copy(update={"model": head})
        return self.model_copy(update=update)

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

    @field_validator(*_OPTIONAL_TEXTS, mode="before")
    @classmethod
    def _read_empty_as_unset(cls, text: Any) -> Any:
        return None if text == "" else text

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _read_names(cls, given: Any) -> list[str]:
        return spellings.read_served_names(given)

    @field_validator("hf_overrides")
    @classmethod
    def _read_overrides(cls, overrides: dict[str, Any]) -> Any:
        return spellings.read_scalars(overrides)

    @field_validator("default_chat_template_kwargs")
    @classmethod
    def _read_template_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        """A template would take the text "false" for true."""
        return {name: spellings.read_boolean(value) for name, value in variables.items()}

    @field_validator("generation_config")
    @classmethod
    def _spell_generation_config(cls, source: str) -> str:
        word = source.strip().lower()
        return word if word in _GENERATION_CONFIG_WORDS else source

    @field_validator("max_model_len", "max_num_batched_tokens", mode="before")
    @classmethod
    def _read_size(cls, size: Any) -> Any:
        return spellings.read_size(size)

    @field_validator("max_model_len", mode="before")
    @classmethod
    def _read_automatic_length(cls, length: Any) -> Any:
        """These ask vLLM for the longest context that fits, which is the default here."""
        return None if str(length).strip().lower() in ("auto", "-1") else length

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
