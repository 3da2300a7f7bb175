"""Checks texts and their parameters against the loaded model, and makes a request of them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from npu_runtime.engine.tokenizer import Tokenizer
from npu_runtime.errors import ConfigError, InvalidRequestError, UnsupportedRequestError
from npu_runtime.pooling.architecture import PoolingArchitecture
from npu_runtime.pooling.head import Floats
from npu_runtime.pooling.inputs import list_inputs, list_pairs
from npu_runtime.pooling.pair_template import PairTemplate
from npu_runtime.pooling.params import PoolingParams
from npu_runtime.pooling.request import PoolingRequest
from npu_runtime.pooling.texts import TextEncoder
from npu_runtime.validation import quote

# Every model takes these names, each for the first of these prompts that it has.
_ROLES = {
    "query": ("query",),
    "document": ("document", "passage", "corpus"),
    "passage": ("passage", "document", "corpus"),
}
_OF_TEMPLATES = ("instruction", "chat_template_kwargs")
_OF_PAIRS = ("max_tokens_per_query", "max_tokens_per_doc")
_SMALLEST_NORM = 1e-12


class PoolingIntake:
    """Touches nothing that a step uses, so it may run on any thread."""

    def __init__(
        self, architecture: PoolingArchitecture, tokenizer: Tokenizer, max_model_len: int, width: int
    ) -> None:
        recipe = architecture.recipe
        self.width = width
        self._recipe = recipe
        self._encoder = TextEncoder(
            tokenizer.backend, max_model_len, architecture.spec.vocab_size, recipe.lowers_case
        )
        self._template = None
        if recipe.scores_pairs:
            self._template = PairTemplate.of(architecture.config, recipe, tokenizer, self._encoder)
        try:
            self._dimensions(PoolingParams())
        except InvalidRequestError as cause:
            raise ConfigError(f"the default of {cause}") from None

    def embed(self, inputs: Any, params: PoolingParams) -> PoolingRequest:
        """`inputs` is a text, a list of token ids, or a list of either."""
        if self._recipe.scores_pairs:
            raise UnsupportedRequestError("this model is a reranker, so it scores pairs but embeds no text")
        _refuse(params, (*_OF_TEMPLATES, *_OF_PAIRS), "is for scoring, and not for embedding")
        finish = partial(_vectors, self._dimensions(params), self._uses_activation(params))
        texts = self._encoder.singles(list_inputs(inputs), self._prompt(params.prompt_name), params)
        return PoolingRequest(texts, self.width, finish)

    def score(self, queries: Any, documents: Any, params: PoolingParams) -> PoolingRequest:
        """Each is a text or a list of texts. There is one query, or one for each document."""
        queries, documents = list_pairs(queries, documents)
        if not self._recipe.scores_pairs:
            return self._score_by_cosine(queries, documents, params)
        _refuse(params, ["dimensions"], "is for embedders, and this model is a reranker")
        prompt = self._prompt(params.prompt_name)
        template = self._template
        if template and not template.was_applied_by_client(queries):
            # The template has the default prompt already, below the instruction of model.json.
            texts = template.encode(queries, documents, prompt if params.prompt_name else "", params)
        else:
            _refuse(params, _OF_TEMPLATES, "is for a template, and none writes these pairs")
            # For a model with a template, a prompt is its instruction, which this client has written.
            texts = self._encoder.pairs(queries, documents, "" if template else prompt, params)
        has_sigmoid = self._recipe.has_sigmoid and self._uses_activation(params)
        return PoolingRequest(texts, self.width, partial(_scores, has_sigmoid))

    def _score_by_cosine(
        self, queries: list[str], documents: list[str], params: PoolingParams
    ) -> PoolingRequest:
        _refuse(params, _OF_TEMPLATES, "is for a reranker's template, and this model is an embedder")
        finish = partial(_cosines, self._dimensions(params), len(queries))
        query_prompt = self._prompt(params.prompt_name or "query")
        texts = self._encoder.singles(queries, query_prompt, params, params.max_tokens_per_query)
        texts += self._encoder.singles(documents, self._prompt("document"), params, params.max_tokens_per_doc)
        return PoolingRequest(texts, self.width, finish)

    def _prompt(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if not name:
            return self._recipe.default_prompt
        if name in prompts:
            return prompts[name]
        if name.lower() not in _ROLES:
            valid = ", ".join(dict.fromkeys([*prompts, *_ROLES]))
            raise InvalidRequestError(f"'prompt_name' cannot be {quote(name)}; choose from {valid}")
        known = (prompts[each] for each in _ROLES[name.lower()] if each in prompts)
        return next(known, "")

    def _dimensions(self, params: PoolingParams) -> int:
        dimensions = params.dimensions or self._recipe.dimensions or self.width
        allowed = self._recipe.allowed_dimensions
        if dimensions > self.width:
            raise InvalidRequestError(f"'dimensions' is {dimensions}, but this model has only {self.width}")
        if allowed is not None and dimensions not in (*allowed, self.width):
            valid = ", ".join(map(str, sorted({*allowed, self.width})))
            raise InvalidRequestError(f"'dimensions' is {dimensions}, but this model takes only {valid}")
        return dimensions

    def _uses_activation(self, params: PoolingParams) -> bool:
        return self._recipe.uses_activation if params.use_activation is None else params.use_activation


def _refuse(params: PoolingParams, keys: Sequence[str], reason: str) -> None:
    for key in keys:
        if getattr(params, key):
            raise InvalidRequestError(f"{key!r} {reason}")


def _vectors(dimensions: int, normalises: bool, outputs: Floats) -> Floats:
    vectors = np.ascontiguousarray(outputs[:, :dimensions])
    if not normalises:
        return vectors
    norms = np.sqrt((vectors * vectors).sum(1, keepdims=True))
    normalised: Floats = vectors / np.maximum(norms, np.float32(_SMALLEST_NORM))
    return normalised


def _cosines(dimensions: int, num_queries: int, outputs: Floats) -> Floats:
    vectors = _vectors(dimensions, True, outputs)
    cosines: Floats = (vectors[:num_queries] * vectors[num_queries:]).sum(1)
    return cosines


def _scores(has_sigmoid: bool, outputs: Floats) -> Floats:
    logits = outputs[:, 0]
    if not has_sigmoid:
        return logits
    # This form cannot overflow.
    probabilities: Floats = np.exp(-np.logaddexp(0, -logits.astype(np.float64))).astype(np.float32)
    return probabilities
