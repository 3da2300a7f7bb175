"""What follows the pooling: a dense layer on the device, and a reranker's last product on the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from npu_runtime.checkpoint.sentence_files import VECTOR_NAME
from npu_runtime.checkpoint.tensor_files import Safetensors
from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import ConfigError
from npu_runtime.layers.weights import Outputs, Weights
from npu_runtime.models import bert, decoder_body
from npu_runtime.models.spec import DecoderSpec
from npu_runtime.pooling.architecture import PoolingArchitecture
from npu_runtime.pooling.recipe import Recipe
from npu_runtime.validation import quote

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Head:
    width: int  # of each text's output
    dense: Callable[[Tensor], Tensor] | None = None
    has_tanh: bool = False
    # A score is the sum of the features times these, plus the bias.
    weights: Floats | None = None
    bias: float = 0

    def finish(self, rows: Floats) -> Floats:
        """Takes what the device has computed. No matmul is used, since its sums depend on the row count."""
        if self.has_tanh:
            rows = np.tanh(rows)
        if self.weights is None:
            return rows
        scores: Floats = (rows * self.weights).sum(1, keepdims=True) + np.float32(self.bias)
        return scores


def load_head(weights: Weights, architecture: PoolingArchitecture, tokenizer: Tokenizer) -> Head:
    weights = weights.in_float()
    spec = architecture.spec
    recipe = architecture.recipe
    if not recipe.scores_pairs:
        return _of_embedder(weights, recipe, spec.hidden_size)
    if isinstance(spec, bert.EncoderSpec):
        return _of_cross_encoder(weights, spec.hidden_size)
    if recipe.score_tokens:
        return _of_token_logits(weights, spec, recipe, tokenizer)
    return _with_classifier(Head(1), weights.under("score"), spec.hidden_size)


def _of_embedder(weights: Weights, recipe: Recipe, width: int) -> Head:
    folder = recipe.files.folder_of("Dense")
    if folder is None:
        return Head(width)
    keys = recipe.files.config_of("Dense")
    activation = str(keys.get("activation_function", "Tanh")).rpartition(".")[2]
    outputs = keys.get("out_features")
    for key, is_supported in (
        ("activation_function", activation in ("Tanh", "Identity")),
        ("out_features", type(outputs) is int and outputs > 0),
        ("use_residual", not keys.get("use_residual")),
        ("module_input_name", keys.get("module_input_name") in (None, VECTOR_NAME)),
        ("module_output_name", keys.get("module_output_name") in (None, VECTOR_NAME)),
    ):
        if not is_supported:
            raise ConfigError(
                f"{folder}: a dense module with {key!r}: {quote(keys.get(key))} is not supported"
            )
    assert outputs
    own = replace(weights, source=Safetensors(folder))
    dense = own.linear([Outputs.all("linear", outputs)], width, bias=own.has("linear.bias"))
    return Head(outputs, dense, has_tanh=activation == "Tanh")


def _of_cross_encoder(weights: Weights, width: int) -> Head:
    if weights.has("classifier.out_proj.weight"):
        hidden = weights.under("classifier")
        classifier = weights.under("classifier.out_proj")
    else:
        hidden = bert.body_of(weights).under("pooler")
        classifier = weights.under("classifier")
    dense = hidden.linear([Outputs.all("dense", width)], width, bias=True)
    return _with_classifier(Head(1, dense, has_tanh=True), classifier, width)


def _with_classifier(head: Head, weights: Weights, width: int) -> Head:
    bias = float(weights.exact("bias", 1)) if weights.has("bias") else 0
    return replace(head, weights=weights.exact("weight", 1, width)[0].numpy().copy(), bias=bias)


def _of_token_logits(weights: Weights, spec: DecoderSpec, recipe: Recipe, tokenizer: Tokenizer) -> Head:
    """The softmax of two logits is the sigmoid of their difference, so one row of weights does for both."""
    name = "lm_head.weight"
    if spec.tied_head and not weights.has(name):
        weights = decoder_body.body_of(weights)
        name = decoder_body.EMBEDDING_NAME
    rows = []
    for token in recipe.score_tokens:
        token_id = tokenizer.backend.token_to_id(token) if isinstance(token, str) else token
        if type(token_id) is not int or not 0 <= token_id < spec.vocab_size:
            raise ConfigError(f"the reranker scores by the token {quote(token)}, which its vocabulary lacks")
        rows.append(weights.exact(name, spec.vocab_size, spec.hidden_size, part=([token_id],))[0].numpy())
    yes, *no = rows
    return Head(1, weights=yes - no[0] if no else yes.copy())
