"""Reads the forms in which a client gives its texts: one by itself, or a list."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from npu_runtime.errors import InvalidRequestError
from npu_runtime.validation import quote


def list_inputs(given: Any) -> list[Any]:
    """Each is a text, or should be a list of token ids."""
    inputs = _as_list(given, "the input")
    return [inputs] if inputs and isinstance(inputs[0], Integral) else inputs


def list_pairs(queries: Any, documents: Any) -> tuple[list[str], list[str]]:
    """There is one query, or one for each document."""
    queries = _texts(queries, "the query")
    documents = _texts(documents, "the documents")
    if len(queries) not in (1, len(documents)):
        raise InvalidRequestError(
            f"there are {len(queries)} queries for {len(documents)} documents; give one, or one for each"
        )
    return queries, documents


def _texts(given: Any, name: str) -> list[str]:
    texts = _as_list(given, name)
    for text in texts:
        if not isinstance(text, str):
            raise InvalidRequestError(f"{name} must be a text or a list of texts, but holds {quote(text)}")
    return texts


def _as_list(given: Any, name: str) -> list[Any]:
    if isinstance(given, str):
        return [given]
    if isinstance(given, bytes | Mapping | set) or not isinstance(given, Iterable):
        raise InvalidRequestError(f"{name} must be a text or a list, not {quote(given)}")
    return list(given)
