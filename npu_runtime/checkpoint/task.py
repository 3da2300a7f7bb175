"""Decides whether a checkpoint generates, embeds or scores pairs. docs/embeddings.md has the rules."""

import logging
from pathlib import Path
from typing import Any, Literal

from npu_runtime.checkpoint.file_names import MODULES_FILE, entry_file, locate_tensors
from npu_runtime.checkpoint.model_types import ENCODER_TYPES, POOLING_DECODER_TYPES, read_model_config
from npu_runtime.checkpoint.sentence_files import read_modules
from npu_runtime.config import EngineConfig
from npu_runtime.errors import ConfigError

logger = logging.getLogger(__name__)

Task = Literal["generate", "embed", "classify"]

_CLASSIFIER_ENDING = "ForSequenceClassification"
_GENERATING_ENDINGS = ("ChatModel", "LMHeadModel")


def choose_task(config: EngineConfig, folder: Path) -> Task:
    task = _find_task(config, folder)
    if config.enable_lora and task != "generate":
        raise ConfigError(
            "model.json: 'enable_lora' is for a model that generates, and this one embeds or scores texts; "
            "merge the adapter into the checkpoint"
        )
    return task


def _find_task(config: EngineConfig, folder: Path) -> Task:
    """As vLLM does, except that a checkpoint which can generate does so unless the settings say otherwise."""
    model_type, keys = read_model_config(folder / "config.json", config.hf_overrides)
    if config.asked_runner == "generate":
        return "generate"
    if config.asked_conversion:
        return config.asked_conversion
    listed = keys.get("architectures")
    names = list(map(str, listed)) if isinstance(listed, list) else []
    is_classifier = "classifier_from_token" in keys or any(
        name.endswith(_CLASSIFIER_ENDING) for name in names
    )
    must_pool = model_type in ENCODER_TYPES or "classifier_from_token" in config.hf_overrides
    if not (must_pool or config.asked_runner):
        is_bare = any(name.endswith("Model") and not name.endswith(_GENERATING_ENDINGS) for name in names)
        if not (is_classifier or is_bare or (folder / MODULES_FILE).exists()):
            return "generate"
        if _can_generate(folder, model_type, keys):
            logger.info('this checkpoint generates; to embed or rerank with it, set "runner": "pooling"')
            return "generate"
    scores_logits = any(module.kind == "LogitScore" for module in read_modules(folder))
    return "classify" if is_classifier or scores_logits else "embed"


def _can_generate(folder: Path, model_type: str, keys: dict[str, Any]) -> bool:
    """`plan` may have no weights. It then takes the checkpoint for what its other files say."""
    entry = entry_file(folder)
    try:
        names = locate_tensors(entry) if entry else {}
    except ConfigError:
        return False
    # None of the decoders that can pool ties its head by default.
    is_tied = keys.get("tie_word_embeddings", model_type not in POOLING_DECODER_TYPES)
    has_head = bool(is_tied) or any("lm_head." in name for name in names)
    return has_head and any(name.startswith(("model.", "language_model.")) for name in names)
