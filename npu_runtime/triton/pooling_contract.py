"""What a client asks of a model that embeds or scores, and what it gets. docs/embeddings.md describes it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic_core import to_json

from npu_runtime.errors import InvalidRequestError, UnsupportedRequestError, cannot_generate
from npu_runtime.pooling.inputs import list_inputs, list_pairs
from npu_runtime.pooling.params import PoolingParams
from npu_runtime.request_limits import RequestLimits
from npu_runtime.sampling.params import SamplingParams
from npu_runtime.triton import contract
from npu_runtime.triton.contract import EMBEDDING_INPUT, SCORE_INPUT, BaseCall
from npu_runtime.triton.tensors import Inputs, response_of
from npu_runtime.validation import Settings

_ON_REQUEST = ("embedding", "num_input_tokens", "num_output_tokens")
# Some clients send the same parameters with every request, and no vector or score depends on these.
_WITHOUT_EFFECT = SamplingParams.model_fields.keys() - PoolingParams.model_fields.keys() - {"lora_name"}
_FLOAT_BYTES = 4


class _Request(Settings):
    error = InvalidRequestError

    pooling_params: dict[str, Any] = Field(default_factory=dict)


class _EmbeddingRequest(_Request):
    subject = repr(EMBEDDING_INPUT)

    input: Any


class _ScoreRequest(_Request):
    subject = repr(SCORE_INPUT)

    query: Any
    documents: Any


@dataclass(frozen=True)
class PoolingCall(BaseCall):
    # The inputs to embed, or the documents to score.
    texts: list[Any]
    # None for embedding.
    queries: list[str] | None
    params: PoolingParams


def read_pooling_call(inputs: Inputs, limits: RequestLimits, width: int) -> PoolingCall:
    """`width` is that of the model's output for one text."""
    name = _name_of_request(inputs)
    given = inputs.get(name)
    limits.check("max_prompt_bytes", len(given), f"{name!r} has {{}} bytes")
    kind = _EmbeddingRequest if name == EMBEDDING_INPUT else _ScoreRequest
    request = kind.model_validate(limits.read_object(given, repr(name)))
    of_triton = inputs.parameters(limits)
    keys = {
        key: value for key, value in of_triton.items() if value is not None and key not in _WITHOUT_EFFECT
    }
    keys |= request.pooling_params
    queueing = contract.take_queueing(keys)
    params = PoolingParams.model_validate(keys)
    size = len(given) + inputs.parameter_bytes()
    if isinstance(request, _EmbeddingRequest):
        queries = None
        texts = list_inputs(request.input)
    else:
        assert isinstance(request, _ScoreRequest)
        queries, texts = list_pairs(request.query, request.documents)
        size += _repeated_size(queries, params) * max(len(texts) - 1, 0)
        limits.check("max_prompt_bytes", size, "with the query before each document, the texts have {} bytes")
    if not texts:
        raise InvalidRequestError("the list of texts is empty")
    limits.check("max_texts", len(texts), "the request has {} texts")
    return PoolingCall(
        queueing=queueing,
        extra_outputs=frozenset(name for name in _ON_REQUEST if inputs.get(f"return_{name}")),
        size=size + len(texts) * width * _FLOAT_BYTES,
        gateway_tag=contract.read_tag(inputs),
        texts=texts,
        queries=queries,
        params=params,
    )


def _name_of_request(inputs: Inputs) -> str:
    """The vLLM backend requires 'text_input' even here, and does not read it. So it is ignored."""
    contract.refuse_images(inputs)
    names = [name for name in (EMBEDDING_INPUT, SCORE_INPUT) if name in inputs]
    if not names:
        raise UnsupportedRequestError(f"{cannot_generate()}; give {EMBEDDING_INPUT!r} or {SCORE_INPUT!r}")
    if len(names) > 1:
        raise InvalidRequestError(f"give only one of the inputs {EMBEDDING_INPUT!r} and {SCORE_INPUT!r}")
    return names[0]


def _repeated_size(queries: list[str], params: PoolingParams) -> int:
    """Of what is written into each pair."""
    size = len(queries[0]) if len(queries) == 1 else 0
    size += len(params.instruction or "")
    return size + (len(repr(params.chat_template_kwargs)) if params.chat_template_kwargs else 0)


def pooling_response(call: PoolingCall, answer: NDArray[np.float32], num_tokens: int) -> Any:
    arrays: dict[str, NDArray[Any]] = {}
    if call.queries is not None:
        arrays["score"] = answer
    elif "embedding" in call.extra_outputs:
        arrays["embedding"] = answer
    else:
        arrays["text_output"] = np.array([to_json(vector.tolist()) for vector in answer], np.object_)
    if "num_input_tokens" in call.extra_outputs:
        arrays["num_input_tokens"] = np.array([num_tokens], np.uint32)
    if "num_output_tokens" in call.extra_outputs:
        arrays["num_output_tokens"] = np.zeros(1, np.uint32)
    return response_of(arrays)
