"""Writes the embedder's request for a question."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [_answer(request) for request in requests]


def _answer(request: Any) -> Any:
    question = pb_utils.get_input_tensor_by_name(request, "question").as_numpy().item()
    embedding_request = {
        "input": question.decode(errors="replace"),
        "pooling_params": {"prompt_name": "query"},
    }
    return pb_utils.InferenceResponse(
        [
            pb_utils.Tensor("embedding_request", np.array([json.dumps(embedding_request)], np.object_)),
            # For the embedder's `return_embedding`, since an ensemble has no constants.
            pb_utils.Tensor("true", np.array([True])),
        ]
    )
