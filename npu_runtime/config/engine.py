"""EngineConfig, which has a field for each key of model.json."""

from collections.abc import Callable
from typing import Any, Literal, get_args

from pydantic import Field, JsonValue, NonNegativeInt, field_validator, model_validator

from npu_runtime.config import spellings, vllm_keys
from npu_runtime.config.adapters import AdapterFolders, read_adapter_list
from npu_runtime.config.compilation import CompilationConfig
from npu_runtime.config.paths import GGUF_TYPE, INSTEAD_OF_GGUF, PathText
from npu_runtime.config.pooling import PoolerConfig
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
_Quantization = Literal[
    "int8",
    "int4",
    "ascend",
    "compressed-tensors",
    "mxfp4",
    "gpt-oss-mxfp4",
    "awq",
    "awq-marlin",
    "auto-awq",
    "gptq",
    "gptq-marlin",
    "auto-gptq",
    "moe-wna16",
]
_MOST_RANKS = 1024
# On an accelerator every slot costs a step some time, so more than this many must be asked for.
_USUAL_LORAS = 4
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
    "lora_folder",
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

    # Embeddings and reranking
    runner: Literal["auto", "generate", "pooling"] = Field(
        default="auto", description="generate, or pooling to embed or rerank; auto goes by the checkpoint"
    )
    convert: Literal["auto", "none", "embed", "classify"] = Field(
        default="auto", description="embed, or classify for a reranker; auto goes by the checkpoint"
    )
    task: Literal["auto", "generate", "embed", "embedding", "classify", "score"] = Field(
        default="auto", description="vLLM's older key for runner and convert"
    )
    pooler_config: PoolerConfig | None = Field(
        default=None, description="replaces the checkpoint's pooling, normalising and dimensions"
    )

    # LoRA
    enable_lora: bool = Field(default=False, description="lets each request name a LoRA adapter")
    lora_modules: dict[str, PathText] | None = Field(
        default=None, description="adapters as NAME=FOLDER or NAME=HUB_ID; default: those of multi_lora.json"
    )
    lora_folder: PathText | None = Field(
        default=None, description="each of its subfolders is an adapter, even one that is added while serving"
    )
    max_loras: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="adapters in one step; default: as many as there are, up to 4",
    )
    max_lora_rank: int = Field(default=16, ge=1, le=1024, description="the largest rank of an adapter")
    lora_dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        default="auto", description="the adapters' type, which can only be the model's"
    )

    # Images. Only a model with a vision tower reads the two objects, and checks their keys.
    language_model_only: bool = Field(default=False, description="leaves the vision tower out")
    limit_mm_per_prompt: dict[str, JsonValue] = Field(
        default_factory=dict, description='the most images in a prompt; default: {"image": 32}'
    )
    mm_processor_kwargs: dict[str, JsonValue] = Field(
        default_factory=dict, description="replaces settings of the image processor, such as max_pixels"
    )
    allowed_media_domains: tuple[str, ...] = Field(
        default=(), description="the hosts from which an image's URL is fetched; default: none"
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
        default=None, description="int8 and int4 quantise at load; any other value names a stored format"
    )
    kv_cache_dtype: Literal["auto", "int8", "bfloat16", "float16", "float32"] = Field(
        default="auto", description="the KV cache's type: auto, or int8 for about twice as many tokens"
    )
    allow_bf16_products: bool = Field(
        default=True, description="a CPU with bfloat16 arithmetic rounds the inputs of matmuls to that type"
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
    def asked_runner(self) -> Literal["generate", "pooling"] | None:
        """None if the settings leave it to the checkpoint."""
        if "generate" in (self.runner, self.task):
            return "generate"
        return "pooling" if self._asks_for_pooling else None

    @property
    def asked_conversion(self) -> Literal["embed", "classify"] | None:
        if self.convert == "embed" or self.task in ("embed", "embedding"):
            return "embed"
        return "classify" if "classify" in (self.convert, self.task) else None

    @property
    def _asks_for_pooling(self) -> bool:
        return bool(
            self.runner == "pooling" or self.task == "score" or self.asked_conversion or self.pooler_config
        )

    @property
    def lora_slots(self) -> int:
        if not self.enable_lora:
            return 0
        if self.lora_modules and not self.lora_folder:
            return self.max_loras or min(len(self.lora_modules), _USUAL_LORAS)
        return self.max_loras or _USUAL_LORAS

    @property
    def adapter_folders(self) -> AdapterFolders:
        return AdapterFolders(self.lora_modules, self.lora_folder)

    @property
    def wants_int8_cache(self) -> bool:
        return self.kv_cache_dtype == "int8"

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
        keys = ["model", "tokenizer", "download_dir", "chat_template", "lora_folder"]
        if self.generation_config not in _GENERATION_CONFIG_WORDS:
            keys.append("generation_config")
        update: dict[str, Any] = {key: resolve(key, text) for key in keys if (text := getattr(self, key))}
        if self.speculative_config and self.head_name:
            head = resolve("speculative_config.model", self.head_name)
            update["speculative_config"] = self.speculative_config.model_copy(update={"model": head})
        if self.lora_modules:
            adapters = self.lora_modules.items()
            update["lora_modules"] = {name: resolve("lora_modules", folder) for name, folder in adapters}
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

    @field_validator("runner", "convert", "task", mode="before")
    @classmethod
    def _spell_word(cls, word: Any) -> str:
        return "auto" if word in ("", [], {}) else str(word).strip().lower()

    @field_validator("pooler_config", mode="before")
    @classmethod
    def _read_empty_object_as_unset(cls, keys: Any) -> Any:
        return None if keys in ("", [], {}) else keys

    @field_validator("enable_lora", "language_model_only", mode="before")
    @classmethod
    def _read_empty_as_off(cls, switch: Any) -> Any:
        return (switch.strip() if isinstance(switch, str) else switch) or False

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _read_adapters(cls, given: Any) -> dict[str, Any]:
        return read_adapter_list(given)

    @field_validator("limit_mm_per_prompt", "mm_processor_kwargs", mode="before")
    @classmethod
    def _read_object_in_text(cls, given: Any) -> Any:
        return spellings.read_object(given)

    @field_validator("allowed_media_domains")
    @classmethod
    def _spell_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        """People write a host as a URL too."""
        return tuple(host.strip().lower().rpartition("://")[2].rstrip("/") for host in hosts)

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

    @field_validator("device_ids", "fallback_operators", "allowed_media_domains", mode="before")
    @classmethod
    def _accept_one_or_commas(cls, value: Any) -> Any:
        return str(value).replace(",", " ").split() if isinstance(value, int | str) else value

    @field_validator("fallback_operators")
    @classmethod
    def _spell_operators(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.strip().lower() for name in names)

    @field_validator("dtype", "lora_dtype", mode="before")
    @classmethod
    def _spell_dtype(cls, dtype: Any) -> str:
        spelling = str(dtype).strip().lower()
        if spelling not in _DTYPE_SPELLINGS:
            raise ValueError(choose_from(spelling, _DTYPE_SPELLINGS))
        return _DTYPE_SPELLINGS[spelling]

    @field_validator("kv_cache_dtype", mode="before")
    @classmethod
    def _spell_kv_cache_dtype(cls, dtype: Any) -> str:
        spelling = str(dtype or "auto").strip().lower()
        if spelling.startswith(("fp8", "float8")):
            raise ValueError("no platform has an FP8 cache; use int8, which is as small")
        if spelling == "int8":
            return spelling
        if spelling not in _DTYPE_SPELLINGS:
            raise ValueError("choose from auto, int8")
        return _DTYPE_SPELLINGS[spelling]

    @field_validator("quantization", mode="before")
    @classmethod
    def _spell_quantization(cls, method: Any) -> str | None:
        spelling = str(method).strip().lower().replace("_", "-")
        if spelling in ("auto", "none"):
            return None
        if spelling == "gguf" or GGUF_TYPE.fullmatch(str(method).strip()):
            raise ValueError(f"the GGUF format is not loaded. {INSTEAD_OF_GGUF}")
        if spelling not in get_args(_Quantization):
            raise ValueError(
                "choose from int8, int4, ascend, compressed-tensors, awq, gptq, mxfp4. The first two "
                "quantise at load, and a quantised checkpoint needs no key"
            )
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
    def _check_task(self) -> "EngineConfig":
        both_conversions = self.asked_conversion == "embed" and "classify" in (self.convert, self.task)
        if both_conversions or (self.asked_runner == "generate" and self._asks_for_pooling):
            raise ConfigError(
                "model.json: 'runner', 'convert', 'task' and 'pooler_config' contradict each other, since a "
                "model either generates, embeds or scores"
            )
        return self

    @model_validator(mode="after")
    def _check_adapters(self) -> "EngineConfig":
        if (self.lora_modules or self.lora_folder) and not self.enable_lora:
            key = "lora_modules" if self.lora_modules else "lora_folder"
            raise ConfigError(f"model.json: {key!r} needs 'enable_lora' to be true")
        if taken := {self.model, *self.served_model_name}.intersection(self.lora_modules or ()):
            raise ConfigError(f"model.json: {min(taken)!r} names both the model and an adapter")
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
