"""The answers of /v1/embeddings, /v1/score and /v1/rerank."""

import json
import time
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

# About a millisecond of writing floats.
_PART_BYTES = 256 << 10


class Outputs(NamedTuple):
    # The vectors, or the scores.
    values: NDArray[np.float32]
    num_tokens: int


class PoolingWriter(ABC):
    id_prefix: ClassVar[str]
    list_name: ClassVar[str] = "data"
    held_bytes = 0

    def __init__(self, request_id: str, model_name: str) -> None:
        fields = {
            "id": f"{self.id_prefix}-{request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": model_name,
            self.list_name: [],
        }
        self._start = json.dumps(fields, separators=(",", ":")).removesuffix("]}").encode()

    def parts(self, outputs: Outputs) -> Iterator[tuple[bytes, bool]]:
        """The JSON in parts, each with whether it is the last."""
        part = bytearray(self._start)
        separator = b""
        for item in self._items(outputs.values):
            if len(part) >= _PART_BYTES:
                yield bytes(part), False
                part.clear()
            part += separator + item
            separator = b","
        part += b'],"usage":{"prompt_tokens":%d,"total_tokens":%d}}' % (
            outputs.num_tokens,
            outputs.num_tokens,
        )
        yield bytes(part), True

    @abstractmethod
    def _items(self, values: NDArray[np.float32]) -> Iterator[bytes]: ...


class EmbeddingWriter(PoolingWriter):
    id_prefix = "embd"

    def __init__(self, request_id: str, model_name: str, in_base64: bool) -> None:
        super().__init__(request_id, model_name)
        self._in_base64 = in_base64

    def _items(self, values: NDArray[np.float32]) -> Iterator[bytes]:
        for index, vector in enumerate(values):
            written = b'"%b"' % b64encode(vector.data) if self._in_base64 else _numbers(vector)
            yield b'{"index":%d,"object":"embedding","embedding":%b}' % (index, written)


class ScoreWriter(PoolingWriter):
    id_prefix = "score"

    def _items(self, values: NDArray[np.float32]) -> Iterator[bytes]:
        for index, score in enumerate(values):
            yield b'{"index":%d,"object":"score","score":%b}' % (index, _numbers(score))


class RerankWriter(PoolingWriter):
    id_prefix = "rerank"
    list_name = "results"

    def __init__(self, request_id: str, model_name: str, documents: list[str], most: int | None) -> None:
        """`documents` is empty if the answer does not repeat them."""
        super().__init__(request_id, model_name)
        self._documents = [json.dumps(document).encode() for document in documents]
        self._most = most
        self.held_bytes = sum(map(len, self._documents))

    def _items(self, values: NDArray[np.float32]) -> Iterator[bytes]:
        for index in np.argsort(-values, kind="stable")[: self._most].tolist():
            document = b'"document":{"text":%b},' % self._documents[index] if self._documents else b""
            yield b'{"index":%d,%b"relevance_score":%b}' % (index, document, _numbers(values[index]))


def _numbers(values: NDArray[np.float32] | np.float32) -> bytes:
    """With the fewest digits that give the same float32 again."""
    return orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
