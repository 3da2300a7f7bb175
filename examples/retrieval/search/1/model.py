"""Finds the passages nearest to a question, and writes the reranker's request.

With more passages than fit a file, ask your vector database here.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

CANDIDATES = 8


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        lines = Path(pb_utils.get_model_dir(), "passages.txt").read_text(encoding="utf-8-sig").splitlines()
        self._passages = [line for line in lines if line.strip()]

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        question = pb_utils.get_input_tensor_by_name(request, "question").as_numpy().item()
        (vector,) = pb_utils.get_input_tensor_by_name(request, "embedding").as_numpy()
        nearest = np.argsort(-(self._vectors @ vector))[:CANDIDATES]
        score_request = {
            "query": question.decode(errors="replace"),
            "documents": [self._passages[index] for index in nearest],
            "pooling_params": {"truncate_prompt_tokens": -1},
        }
        return pb_utils.InferenceResponse([_json_tensor("score_request", score_request)])

    @cached_property
    def _vectors(self) -> Any:
        """Made at the first question, since the embedder may load after this model."""
        params = {"prompt_name": "document", "truncate_prompt_tokens": -1}
        inputs = [
            _json_tensor("embedding_request", {"input": self._passages, "pooling_params": params}),
            pb_utils.Tensor("return_embedding", np.array([True])),
        ]
        request = pb_utils.InferenceRequest(
            model_name="embedder", inputs=inputs, requested_output_names=["embedding"]
        )
        response = request.exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return pb_utils.get_output_tensor_by_name(response, "embedding").as_numpy().copy()


def _json_tensor(name: str, content: Any) -> Any:
    return pb_utils.Tensor(name, np.array([json.dumps(content)], np.object_))
