"""Small random embedders and rerankers, and what `transformers` computes with them, one text at a time."""

import json
import random
import string
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support import checkpoints

LONGEST = 200
PROMPTS = {"query": "query: ", "document": "passage: "}
QWEN3_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
# As Qwen's model card writes it.
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

_WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "and", "then", "zebra", "élan"]
_SIZES = {
    "vocab_size": checkpoints.VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 640,
    "initializer_range": 0.15,
}
_QWEN3 = {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_ROBERTA = {"type_vocab_size": 1, "pad_token_id": 1}
# Each one's class, its further keys of config.json, and its pooling.
_VARIANTS = {
    "bert": ("BertModel", {}, "mean_tokens"),
    "xlm-roberta": ("XLMRobertaModel", _ROBERTA, "cls_token"),
    "qwen3": ("Qwen3Model", _QWEN3, "lasttoken"),
    "bert-reranker": ("BertForSequenceClassification", {"num_labels": 1}, None),
    "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", {"num_labels": 1, **_ROBERTA}, None),
    "qwen3-reranker": ("Qwen3ForCausalLM", _QWEN3, None),
}
VARIANTS = list(_VARIANTS)


def settings_of(name):
    return {"hf_overrides": QWEN3_RERANKER} if name == "qwen3-reranker" else {}


def random_texts(*lengths):
    """Of this many words each."""
    source = random.Random(0)
    return [" ".join(source.choices(_WORDS, k=length)) for length in lengths]


def write(folder, name):
    class_name, keys, pooling = _VARIANTS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**_SIZES | keys))
    for parameter in model.parameters():
        # Norms start at one and biases at zero, which would hide a layer that ignores them.
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder)
    tokenizer = (
        _byte_level(folder, pooling) if name.startswith("qwen3") else _word_pieces(name.startswith("bert"))
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    if pooling:
        _write_modules(folder, pooling, has_dense=name == "xlm-roberta")
    return folder


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def _word_pieces(has_types):
    letters = string.ascii_lowercase + ":"
    pieces = dict.fromkeys(
        ["<s>", "<pad>", "</s>", "<unk>", *_WORDS[:-2], *letters, *(f"##{each}" for each in letters)]
    )
    tokenizer = Tokenizer(
        models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>")
    )
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pair = "<s> $A </s> $B:1 </s>:1" if has_types else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)])
    return tokenizer


def _byte_level(folder, is_embedder):
    checkpoints.write_byte_level_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["yes", "no"])
    if is_embedder:
        ending = [("</s>", checkpoints.EOS)]
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A $B </s>", ending)
    return tokenizer


def _write_modules(folder, pooling, has_dense):
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in kinds.items()
        if has_dense or kind != "Dense"
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling" / "config.json", {f"pooling_mode_{pooling}": True})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": LONGEST})
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    if has_dense:
        keys = {"out_features": 40, "activation_function": "torch.nn.modules.activation.Tanh"}
        write_json(folder / "2_Dense" / "config.json", keys)
        layer = torch.nn.Linear(_SIZES["hidden_size"], 40)
        save_file(layer.state_dict(prefix="linear."), folder / "2_Dense" / "model.safetensors")


@cache
def _loaded(folder):
    class_name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, class_name).from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@torch.inference_mode()
def _run(folder, *texts, **truncation):
    model, tokenizer = _loaded(folder)
    has_types = model.config.model_type == "bert"
    return model(**tokenizer(*texts, return_token_type_ids=has_types, return_tensors="pt", **truncation))


def expected_vectors(folder, texts, **truncation):
    modes = json.loads((folder / "1_Pooling" / "config.json").read_text())
    states = [_run(folder, text, **truncation).last_hidden_state[0] for text in texts]
    if modes.get("pooling_mode_mean_tokens"):
        vectors = torch.stack([each.mean(0) for each in states])
    else:
        vectors = torch.stack([each[0 if modes.get("pooling_mode_cls_token") else -1] for each in states])
    if (folder / "2_Dense").exists():
        dense = load_file(folder / "2_Dense" / "model.safetensors")
        vectors = F.linear(vectors, dense["linear.weight"], dense["linear.bias"]).tanh()
    return F.normalize(vectors).numpy()


def expected_logits(folder, query, documents, instruction=QWEN3_INSTRUCTION, **truncation):
    model, tokenizer = _loaded(folder)
    if model.config.model_type != "qwen3":
        return np.array([_run(folder, query, each, **truncation).logits.item() for each in documents])
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    rows = [_run(folder, QWEN3_PROMPT.format(instruction, query, each)).logits[0, -1] for each in documents]
    return np.array([float(row[yes] - row[no]) for row in rows])


def outputs_of(llm, name, texts):
    """A reranker scores each text for a fixed query."""
    return llm.score("the lazy dog", texts) if name.endswith("reranker") else llm.embed(texts)


def check_outputs(llm, folder, name, tolerance, lengths=(1, 3, 3, 17, 40, 9)):
    texts = random_texts(*lengths)
    if name.endswith("reranker"):
        expected = 1 / (1 + np.exp(-expected_logits(folder, "the lazy dog", texts)))
    else:
        expected = expected_vectors(folder, texts)
    np.testing.assert_allclose(outputs_of(llm, name, texts), expected, atol=tolerance, rtol=0)
