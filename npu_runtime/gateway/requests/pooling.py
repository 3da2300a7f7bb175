"""The bodies of /v1/embeddings, /v1/score and /v1/rerank, as OpenAI's and vLLM's clients send them."""

import json
from abc import ABC, abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import NonNegativeInt

from npu_runtime.errors import InvalidRequestError
from npu_runtime.gateway.answers.pooling import EmbeddingWriter, PoolingWriter, RerankWriter, ScoreWriter
from npu_runtime.gateway.job import PoolingJob
from npu_runtime.gateway.requests.body import Json, List, QueuedBody
from npu_runtime.pooling.inputs import list_inputs, list_pairs
from npu_runtime.pooling.params import AnyCase, PoolingParams
from npu_runtime.request_limits import RequestLimits
from npu_runtime.triton.loaded import LoadedEngine
from npu_runtime.validation import with_own_names

# The names that older releases of vLLM, sentence-transformers and other servers have for a parameter.
_OTHER_NAMES = {
    "normalize": "use_activation",
    "normalize_embeddings": "use_activation",
    "activation": "use_activation",
    "input_type": "prompt_name",
    "task": "prompt_name",
    "output_dimension": "dimensions",
    "truncate_dim": "dimensions",
}
# vLLM's names for the queries and for the documents of a score request.
_QUERY_KEYS = ("queries", "text_1", "data_1")
_DOCUMENT_KEYS = ("documents", "items", "text_2", "data_2")


class PoolingBody(QueuedBody, ABC):
    parameter_keys = frozenset({*PoolingParams.model_fields, *_OTHER_NAMES})
    tasks = ("embed", "classify")
    input_name: ClassVar[str] = "score_request"

    # Nothing is cached between these requests, so no salt is needed to keep them apart.
    cache_salt: str = ""

    def job(self, engine: LoadedEngine, request_id: str, model_name: str, parameters: Json) -> PoolingJob:
        limits = engine.config.request_limits
        texts = self._texts(limits)
        renamed = with_own_names(parameters, _OTHER_NAMES, self.subject, self.error)
        request = {**texts, "pooling_params": renamed | self.queueing()}
        # The engine refuses half of a surrogate pair.
        content = json.dumps(request, ensure_ascii=False, separators=(",", ":")).encode(
            errors="surrogatepass"
        )
        limits.check("max_prompt_bytes", len(content), "the texts have {} bytes")
        return PoolingJob(
            engine.name, limits, self.input_name, content, self._writer(request_id, model_name, texts)
        )

    @abstractmethod
    def _texts(self, limits: RequestLimits) -> Json:
        """As the engine's input has them."""

    @abstractmethod
    def _writer(self, request_id: str, model_name: str, texts: Json) -> PoolingWriter: ...


class EmbeddingBody(PoolingBody):
    input_name = "embedding_request"

    input: Any
    encoding_format: Annotated[Literal["float", "base64"], AnyCase] = "float"
    embed_dtype: Annotated[Literal["float32"], AnyCase] = "float32"
    # Other clients ask for quantised vectors with these two.
    precision: Annotated[Literal["float32"], AnyCase] = "float32"
    output_dtype: Annotated[Literal["float"], AnyCase] = "float"
    endianness: Annotated[Literal["native", "little"], AnyCase] = "native"
    padding: Annotated[Literal["do_not_pad"], AnyCase] = "do_not_pad"

    def _texts(self, limits: RequestLimits) -> Json:
        return {"input": _counted(list_inputs(self.input), limits)}

    def _writer(self, request_id: str, model_name: str, texts: Json) -> PoolingWriter:
        return EmbeddingWriter(request_id, model_name, in_base64=self.encoding_format == "base64")


class ScoreBody(PoolingBody):
    queries: Any = None
    text_1: Any = None
    data_1: Any = None
    documents: Any = None
    items: Any = None
    text_2: Any = None
    data_2: Any = None
    # Clients of older releases of vLLM send it.
    encoding_format: Annotated[Literal["float"], AnyCase] = "float"

    def _texts(self, limits: RequestLimits) -> Json:
        return _pairs(self._one_of(_QUERY_KEYS), self._one_of(_DOCUMENT_KEYS), limits)

    def _writer(self, request_id: str, model_name: str, texts: Json) -> PoolingWriter:
        return ScoreWriter(request_id, model_name)

    def _one_of(self, keys: tuple[str, ...]) -> Any:
        given = self.model_fields_set.intersection(keys)
        if len(given) != 1:
            raise InvalidRequestError(f"give exactly one of the keys {', '.join(keys)}")
        return getattr(self, given.pop())


class RerankBody(PoolingBody):
    query: str
    documents: Any
    # Zero is all.
    top_n: NonNegativeInt = 0
    return_documents: bool = True
    rank_fields: List[Literal["text"]] = []  # noqa: RUF012

    def _texts(self, limits: RequestLimits) -> Json:
        documents = self.documents
        if isinstance(documents, list):
            documents = [each.get("text", each) if isinstance(each, dict) else each for each in documents]
        return _pairs(self.query, documents, limits)

    def _writer(self, request_id: str, model_name: str, texts: Json) -> PoolingWriter:
        documents = texts["documents"] if self.return_documents else []
        return RerankWriter(request_id, model_name, documents, self.top_n or None)


POOLING_BODIES: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingBody,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
    **dict.fromkeys(("/v1/score", "/score"), ScoreBody),
}


def _pairs(given_queries: Any, given_documents: Any, limits: RequestLimits) -> Json:
    queries, documents = list_pairs(given_queries, given_documents)
    return {"query": queries, "documents": _counted(documents, limits)}


def _counted(texts: list[Any], limits: RequestLimits) -> list[Any]:
    limits.check("max_texts", len(texts), "the request has {} texts")
    return texts
