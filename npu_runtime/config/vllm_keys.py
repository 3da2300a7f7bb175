"""Arguments of vLLM's engine and server that are not settings here. docs/from-vllm.md lists them.

Each is a key of model.json and a flag. One that only tunes vLLM's internals is accepted. One that would
change an answer, or that asks for a feature, is refused unless its value asks for nothing.
"""

import logging
from typing import Any, NamedTuple

from npu_runtime.errors import ConfigError

logger = logging.getLogger(__name__)

# True-or-false keys without an effect.
_IDLE_SWITCHES = (
    # These ask for what is always so, or is chosen automatically.
    "async_scheduling",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_prompt_tokens_details",
    "enable_reasoning",
    "enable_request_id_headers",
    "trust_remote_code",
    # vLLM's kernels, scheduler and processes
    "disable_async_output_proc",
    "disable_cascade_attn",
    "disable_custom_all_reduce",
    "disable_frontend_multiprocessing",
    "disable_hybrid_kv_cache_manager",
    "enable_dbo",
    "enable_eplb",
    "enable_flashinfer_autotune",
    "enable_sleep_mode",
    "numa_bind",
    "use_v2_block_manager",
    # Logs
    "aggregate_engine_logging",
    "disable_fastapi_docs",
    "disable_log_requests",
    "disable_uvicorn_access_log",
    "enable_log_outputs",
    "enable_log_requests",
    "enable_server_load_tracking",
    "log_error_stack",
    "use_tqdm_on_load",
    # A rank always holds the part of an adapter that needs no collective.
    "fully_sharded_loras",
    # vLLM's handling of images
    "disable_chunked_mm_input",
    "disable_mm_preprocessor_cache",
    "skip_mm_profiling",
)
# Other keys without an effect.
_IDLE_VALUES = (
    # vLLM's kernels, scheduler and processes
    "all2all_backend",
    "api_server_count",
    "attention_backend",
    "attention_config",
    "code_revision",
    "cuda_graph_sizes",
    "data_parallel_backend",
    "distributed_executor_backend",
    "distributed_timeout_seconds",
    "eplb_config",
    "guided_decoding_backend",
    "kernel_config",
    "long_prefill_token_threshold",
    "mamba_cache_mode",
    "max_cudagraph_capture_size",
    "max_long_partial_prefills",
    "max_num_partial_prefills",
    "max_parallel_loading_workers",
    "max_seq_len_to_capture",
    "model_impl",
    "model_loader_extra_config",
    "moe_backend",
    "num_scheduler_steps",
    "optimization_level",
    "performance_mode",
    "preemption_mode",
    "prefix_caching_hash_algo",
    "safetensors_load_strategy",
    "scheduling_policy",
    "stream_interval",
    "swap_space",
    "tokenizer_pool_size",
    # Logs
    "disable_access_log_for_endpoints",
    "max_log_len",
    "show_hidden_metrics_for_version",
    "uvicorn_log_level",
    # The system's page cache keeps the files of adapters that were swapped out.
    "max_cpu_loras",
    # No request can name a file, and the rest tunes vLLM's handling of videos and images.
    "allowed_local_media_path",
    "media_io_kwargs",
    "mm_encoder_tp_mode",
    "mm_processor_cache_gb",
    "mm_processor_cache_type",
)
# These are settings only together with `enable_lora`.
_LORA_SIZES = ("lora_dtype", "max_lora_rank", "max_loras")


class _Refusal(NamedTuple):
    # The values that ask for nothing, in lower case.
    neutral: tuple[str, ...]
    reason: str


_OFF = ("false", "0")
_ZERO = ("0", "0.0")
_ONE = ("1", "1.0")
_NO_PLUGINS = "plug-ins are not loaded"
_NO_OFFLOADING = "the weights and the KV cache stay on the device"
_NO_CONTEXT_SPLIT = "a sequence is not split over devices; use 'tensor_parallel_size'"
_USE_WORKERS = "set 'nnodes' and 'master_addr' on the first host, and run `triton-npu worker` on the others"
_REFUSED = {
    "pipeline_parallel_size": _Refusal(_ONE, "layers are not split into stages; use 'tensor_parallel_size'"),
    "decode_context_parallel_size": _Refusal(_ONE, _NO_CONTEXT_SPLIT),
    "prefill_context_parallel_size": _Refusal(_ONE, _NO_CONTEXT_SPLIT),
    "node_rank": _Refusal(_ZERO, _USE_WORKERS),
    "headless": _Refusal(_OFF, _USE_WORKERS),
    "data_parallel_address": _Refusal((), _USE_WORKERS),
    "data_parallel_rank": _Refusal((), _USE_WORKERS),
    "data_parallel_rpc_port": _Refusal((), _USE_WORKERS),
    "data_parallel_size_local": _Refusal((), _USE_WORKERS),
    "data_parallel_start_rank": _Refusal(_ZERO, _USE_WORKERS),
    "device": _Refusal(("auto",), "use 'platform'"),
    "mamba_cache_dtype": _Refusal(("auto",), "the platform chooses the recurrent state's type"),
    "mamba_ssm_cache_dtype": _Refusal(("auto",), "the platform chooses the recurrent state's type"),
    "calculate_kv_scales": _Refusal(_OFF, "an int8 KV cache finds any scales that it needs by itself"),
    "kv_cache_memory_bytes": _Refusal((), "use 'gpu_memory_utilization' or 'num_gpu_blocks_override'"),
    "cpu_offload_gb": _Refusal(_ZERO, _NO_OFFLOADING),
    "kv_offloading_size": _Refusal(_ZERO, _NO_OFFLOADING),
    "kv_transfer_config": _Refusal((), "the KV cache is not shared between engines"),
    "kv_events_config": _Refusal((), "the KV cache publishes no events"),
    "load_format": _Refusal(("auto", "safetensors"), "only safetensors files are loaded"),
    "config_format": _Refusal(("auto", "hf"), "only config.json is read"),
    "hf_config_path": _Refusal((), "the checkpoint's own config.json is read; use 'hf_overrides'"),
    "hf_token": _Refusal(("true",), "set HF_TOKEN in the environment, which keeps the token out of logs"),
    "tokenizer_mode": _Refusal(
        ("auto", "hf", "deepseek_v32"), "only Hugging Face's fast tokenizers are used"
    ),
    "skip_tokenizer_init": _Refusal(_OFF, "the tokenizer is always loaded; a request may send token ids"),
    "enable_prompt_embeds": _Refusal(_OFF, "a prompt is a text or token ids"),
    "logprobs_mode": _Refusal(("raw_logprobs",), "logprobs are those of the model, before any sampling"),
    "structured_outputs_config": _Refusal((), "llguidance enforces all grammars; see 'reasoning_parser'"),
    "logits_processors": _Refusal((), _NO_PLUGINS),
    "scheduler_cls": _Refusal((), _NO_PLUGINS),
    "worker_cls": _Refusal(("auto",), _NO_PLUGINS),
    "worker_extension_cls": _Refusal((), _NO_PLUGINS),
    "tool_parser_plugin": _Refusal((), _NO_PLUGINS),
    "reasoning_parser_plugin": _Refusal((), _NO_PLUGINS),
    "middleware": _Refusal((), _NO_PLUGINS),
    "tool_server": _Refusal((), "the server runs no tools"),
    "chat_template_content_format": _Refusal(("auto", "string"), "the template decides the content's form"),
    "trust_request_chat_template": _Refusal(_OFF, "a request cannot bring a template; use 'chat_template'"),
    "exclude_tools_when_tool_choice_none": _Refusal(_OFF, "leave the tools out of such a request"),
    "response_role": _Refusal(("assistant",), "an answer always has that role"),
    "return_tokens_as_token_ids": _Refusal(_OFF, "the server has no such default for its requests"),
    "enable_force_include_usage": _Refusal(_OFF, "a request asks for usage in its 'stream_options'"),
    "otlp_traces_endpoint": _Refusal((), "give Triton's own --trace-config after --"),
    "max_num_queued_reqs": _Refusal((), "use 'max_waiting_requests' in 'request_limits'"),
    "shutdown_timeout": _Refusal((), "use --drain-seconds"),
    "port": _Refusal((), "use --openai-port for OpenAI's API, or --http-port for Triton's"),
    "uds": _Refusal((), "the server listens only on TCP ports"),
    "root_path": _Refusal((), "let the proxy remove its prefix"),
    "config": _Refusal((), "give a model.json as MODEL"),
}

# Keys that are another name for a key inside a setting.
MOVED = {
    "cudagraph_capture_sizes": ("compilation_config", "cudagraph_capture_sizes"),
    "rope_scaling": ("hf_overrides", "rope_scaling"),
    "rope_theta": ("hf_overrides", "rope_theta"),
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
}
_OLDER_SPECULATION = {
    "speculative_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
}

WITHOUT_EFFECT = frozenset([*_IDLE_SWITCHES, *_IDLE_VALUES, *_REFUSED])
ALL = WITHOUT_EFFECT | {*MOVED, *_OLDER_SPECULATION}
# As flags, the switches take no value, the lists take several, and all other keys take one.
SWITCHES = frozenset([*_IDLE_SWITCHES, *(key for key in _REFUSED if _REFUSED[key].neutral == _OFF)])
LISTS = frozenset(
    [
        "cuda_graph_sizes",
        "cudagraph_capture_sizes",
        "logits_processors",
    ]
)


def translate(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys with those of vLLM renamed or left out."""
    is_lora_off = str(keys.get("enable_lora") or False).strip().lower() in _OFF
    left_out = WITHOUT_EFFECT.union(_LORA_SIZES) if is_lora_off else WITHOUT_EFFECT
    idle = [key for key, value in keys.items() if key in left_out and value is not None]
    for key in idle:
        check_neutral(key, keys[key])
    if idle:
        logger.info("these keys of model.json have no effect here: %s", ", ".join(idle))
    return with_current_names({key: value for key, value in keys.items() if key not in left_out})


def check_neutral(key: str, value: Any) -> None:
    """The message leaves the value out, since it may be a secret."""
    refusal = _REFUSED.get(key)
    if not refusal or value in (None, "", [], {}) or str(value).strip().lower() in refusal.neutral:
        return
    verdict = f"can only be {refusal.neutral[0]}" if refusal.neutral else "is not supported"
    raise ConfigError(f"model.json: {key!r} {verdict}: {refusal.reason}")


def with_current_names(keys: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in keys.items() if key not in MOVED and key not in _OLDER_SPECULATION}
    if older := {new: keys[old] for old, new in _OLDER_SPECULATION.items() if keys.get(old) is not None}:
        if own.get("speculative_config") or "model" not in older:
            raise ConfigError("model.json: put all settings of speculation inside 'speculative_config'")
        own["speculative_config"] = _with_method(older)
    for key, (setting, inner_key) in MOVED.items():
        if keys.get(key) is not None:
            inner = own.get(setting) or {}
            if not isinstance(inner, dict) or inner_key in inner:
                raise ConfigError(f"model.json: give {key!r} only as {inner_key!r} inside {setting!r}")
            own[setting] = inner | {inner_key: keys[key]}
    return own


def _with_method(settings: dict[str, Any]) -> dict[str, Any]:
    """The older keys name none, so the model's name tells."""
    name = str(settings["model"]).lower()
    if name in ("[ngram]", "ngram"):
        return settings | {"method": "ngram", "model": None}
    if "eagle" in name:
        return settings | {"method": "eagle3" if "eagle3" in name else "eagle"}
    # These keys ask for no lookup, so it must not reveal other clients' answers by its speed.
    return {"suffix_decoding_max_cached_requests": 0} | settings | {"method": "auto"}
