"""Writes the chat that asks the question, with the passages that the reranker has scored highest."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

PASSAGES = 2


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [_answer(request) for request in requests]


def _answer(request: Any) -> Any:
    scored = json.loads(pb_utils.get_input_tensor_by_name(request, "score_request").as_numpy().item())
    scores = pb_utils.get_input_tensor_by_name(request, "score").as_numpy()
    passages = "\n".join(scored["documents"][index] for index in np.argsort(-scores)[:PASSAGES])
    messages = [{"role": "user", "content": f"{passages}\n\nAnswer from the text above: {scored['query']}"}]
    return pb_utils.InferenceResponse(
        [pb_utils.Tensor("messages", np.array([json.dumps(messages)], np.object_))]
    )
