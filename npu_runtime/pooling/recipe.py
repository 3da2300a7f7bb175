"""How a model's hidden states become vectors or scores, and what is done to a text before it.

`pooler_config` comes first, then the files of sentence-transformers, then config.json, then vLLM's defaults.
"""

from pathlib import Path
from typing import Any

from npu_runtime.checkpoint.sentence_files import VECTOR_NAME, SentenceFiles
from npu_runtime.checkpoint.task import Task
from npu_runtime.config import EngineConfig
from npu_runtime.config.pooling import PoolerConfig, PoolingType
from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_if_present

# The keys of config.json that are read here, and that say nothing of the layers.
RECIPE_KEYS = frozenset(
    """
    architectures classifier_from_token id2label is_matryoshka is_original_qwen3_reranker label2id
    matryoshka_dimensions method num_labels problem_type sbert_ce_default_activation_function
    sentence_transformers
    """.split()  # noqa: SIM905
)

# The modules that may follow the transformer, in their order.
_MODULES = {"embed": ("Pooling", "Dense", "Normalize"), "classify": ("LogitScore",)}
_POOLING_TYPES: dict[str, PoolingType] = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}
# Before version 5.4, each mode had a switch of its own.
_MODE_SWITCH = "pooling_mode_"
_SWITCHED_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
# These keys of sentence_bert_config.json would change the tokens or the model.
_UNSUPPORTED_KEYS = (
    *("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)
_TRANSFORMER_TASKS = ("feature-extraction", "sequence-classification", "text-generation")
_TRANSFORMER_OUTPUTS = ("last_hidden_state", "logits")


class Recipe:
    def __init__(
        self, config: EngineConfig, folder: Path, task: Task, keys: dict[str, Any], is_encoder: bool
    ) -> None:
        """`keys` are those of config.json, with the overrides."""
        files = SentenceFiles(folder)
        settings = config.pooler_config or PoolerConfig()
        self.files = files
        self.scores_pairs = task == "classify"
        _check_modules(files, task)
        _check_transformer(files)
        _check_normalising(files)
        self.pooling_type = settings.pooling_type or _pooling_type(files) or ("CLS" if is_encoder else "LAST")
        self.prompts = files.prompts
        self.default_prompt = files.default_prompt
        excludes_prompts = files.config_of("Pooling").get("include_prompt") is False
        if excludes_prompts and any(self.prompts.values()) and self.pooling_type != "LAST":
            raise ConfigError(f"{files.folder_of('Pooling')}: 'include_prompt': false is not supported")
        self.lowers_case = bool(files.transformer.get("do_lower_case"))
        self.usual_length = _usual_length(files)
        self.has_saved_template = "message" in (files.transformer.get("modality_config") or ())
        self.template_variables = _check_processing(files, self.has_saved_template and not self.scores_pairs)

        # The activation of an embedding is its norm.
        by_default = self.scores_pairs or not files.modules or "Normalize" in files.kinds
        self.uses_activation = by_default if settings.use_activation is None else settings.use_activation
        self.dimensions = settings.dimensions or _count(files.settings, "truncate_dim", folder)
        self.allowed_dimensions = _allowed_dimensions(keys)

        # A decoder may score by the logits of tokens, given by text or by id: "yes", and perhaps "no".
        self.score_tokens = _score_tokens(files, keys) if self.scores_pairs else []
        self.is_qwen3_reranker = bool(keys.get("is_original_qwen3_reranker"))
        self.has_sigmoid = self.scores_pairs and _has_sigmoid(files, keys)
        if self.scores_pairs and not self.score_tokens:
            _check_one_label(keys)
        if self.score_tokens and is_encoder:
            raise ConfigError(
                "an encoder has no logits of tokens to score by; remove 'classifier_from_token'"
            )
        if self.scores_pairs and self.dimensions:
            raise ConfigError(
                "model.json, in 'pooler_config': a reranker gives one score, so it has no 'dimensions'"
            )


def _check_modules(files: SentenceFiles, task: Task) -> None:
    if not files.modules:
        return
    allowed = iter(("Transformer", *_MODULES[task]))
    for kind in files.kinds:
        # Each search goes on where the last one ended, which checks the order too.
        if kind not in allowed:
            raise ConfigError(
                f"{files.folder / 'modules.json'}: the module {quote(kind)} is not supported there. "
                f"To {task}, the transformer may be followed by {', '.join(_MODULES[task])}, in this order"
            )


def _check_transformer(files: SentenceFiles) -> None:
    """It must be the model at the top of the folder, and hand on its last hidden states or its logits."""
    if files.folder_of("Transformer") not in (None, files.folder):
        raise ConfigError(
            f"{files.folder / 'modules.json'}: a transformer in a folder of its own is not supported"
        )
    keys = files.transformer
    task = keys.get("transformer_task")
    if task not in (None, *_TRANSFORMER_TASKS):
        raise ConfigError(f"{files.transformer_file}: 'transformer_task': {quote(task)} is not supported")
    calls = keys.get("modality_config") or {}
    for call in calls.values() if isinstance(calls, dict) else [calls]:
        match call:
            case {"method": "forward", "method_output_name": output} if output in _TRANSFORMER_OUTPUTS:
                continue
        raise ConfigError(f"{files.transformer_file}: {quote(call)} in 'modality_config' is not supported")


def _check_normalising(files: SentenceFiles) -> None:
    folder = files.folder_of("Normalize")
    # Older releases save no settings for this module.
    keys = read_json_if_present(folder / "config.json") if folder else {}
    for key in ("module_input_name", "module_output_name"):
        if keys.get(key) not in (None, VECTOR_NAME):
            raise ConfigError(f"{folder}: normalising with {key!r}: {quote(keys[key])} is not supported")


def _pooling_type(files: SentenceFiles) -> PoolingType | None:
    if "Pooling" not in files.kinds:
        return None
    keys = files.config_of("Pooling")
    switched = [
        key.removeprefix(_MODE_SWITCH)
        for key, is_on in keys.items()
        if key.startswith(_MODE_SWITCH) and is_on
    ]
    given = keys.get("pooling_mode") or [_SWITCHED_MODES.get(name, name) for name in switched] or "mean"
    mode = "+".join(map(str, given)) if isinstance(given, list) else str(given)
    if mode not in _POOLING_TYPES:
        raise ConfigError(
            f"{files.folder_of('Pooling')}: the pooling mode {quote(mode)} is not supported; "
            f"these are: {', '.join(_POOLING_TYPES)}"
        )
    return _POOLING_TYPES[mode]


def _usual_length(files: SentenceFiles) -> int | None:
    """The longest text that the checkpoint is meant for. A tokenizer without a limit names a huge one."""
    stated = _count(files.transformer, "max_seq_length", files.transformer_file)
    of_tokenizer = read_json_if_present(files.folder / "tokenizer_config.json").get("model_max_length")
    return stated or (of_tokenizer if isinstance(of_tokenizer, int) and of_tokenizer > 1 else None)


def _count(keys: dict[str, Any], name: str, source: Path) -> int | None:
    count = keys.get(name)
    if count is not None and not (type(count) is int and count > 0):
        raise ConfigError(f"{source}: {name!r} must be a positive integer, not {quote(count)}")
    return count


def _check_processing(files: SentenceFiles, embeds_messages: bool) -> dict[str, Any]:
    """Returns the variables that the checkpoint gives its template."""
    keys = files.transformer
    match keys.get("processing_kwargs") or {"chat_template": {}}:
        case {"chat_template": dict(variables), **others} if not others:
            refused = [key for key in _UNSUPPORTED_KEYS if keys.get(key)]
        case _:
            refused = ["processing_kwargs"]
    if refused:
        raise ConfigError(f"{files.transformer_file}: {refused[0]!r} is not supported")
    if embeds_messages:
        raise ConfigError(
            f"{files.transformer_file}: 'modality_config' embeds texts through the chat template, which is "
            "not supported"
        )
    return variables


def _allowed_dimensions(keys: dict[str, Any]) -> list[int] | None:
    """None if a vector may be cut to any length."""
    listed = keys.get("matryoshka_dimensions")
    if not listed:
        return [] if keys.get("is_matryoshka") is False else None
    if not (isinstance(listed, list) and all(type(each) is int for each in listed)):
        raise ConfigError(f"config.json: 'matryoshka_dimensions' must list integers, not {quote(listed)}")
    return listed


def _score_tokens(files: SentenceFiles, keys: dict[str, Any]) -> list[str | int]:
    method = keys.get("method") or ("from_2_way_softmax" if keys.get("is_original_qwen3_reranker") else None)
    match keys.get("classifier_from_token"), method:
        case None, _:
            module = files.config_of("LogitScore")
            token_ids = [module.get("true_token_id"), module.get("false_token_id")]
            return [token_id for token_id in token_ids if token_id is not None]
        case [str(no), str(yes)], "from_2_way_softmax":
            return [yes, no]
        case [str(yes)], "no_post_processing":
            return [yes]
    raise ConfigError(
        "'classifier_from_token' must list the tokens for no and yes, with "
        '"is_original_qwen3_reranker": true or "method": "from_2_way_softmax"; '
        'or one token, with "method": "no_post_processing"'
    )


def _has_sigmoid(files: SentenceFiles, keys: dict[str, Any]) -> bool:
    nested = keys.get("sentence_transformers")
    named = (
        # vLLM's way to load a reranker gives a probability, whatever these files say.
        None if "classifier_from_token" in keys else files.settings.get("activation_fn"),
        nested.get("activation_fn") if isinstance(nested, dict) else None,
        keys.get("sbert_ce_default_activation_function"),
        "Identity" if keys.get("problem_type") == "regression" else "Sigmoid",
    )
    name = str(next(filter(None, named)))
    kind = name.rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise ConfigError(
            f"the reranker's activation {quote(name)} is not supported; Sigmoid and Identity are"
        )
    return kind == "Sigmoid"


def _check_one_label(keys: dict[str, Any]) -> None:
    names = keys.get("id2label")
    # transformers leaves its default of two labels out of the file.
    labels = keys.get("num_labels") or (len(names) if isinstance(names, dict) else 2)
    if labels != 1:
        raise ConfigError(
            f"config.json describes a classifier with {quote(labels)} labels, but a reranker has one. "
            "To score by the logits of two tokens, name them as 'classifier_from_token' in 'hf_overrides'"
        )
