"""The contenders of `benchmarks.embeddings`. Each runs in a process of its own."""

import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CLIENTS = 64
LIST_CASE = "One list"
CLIENTS_CASE = f"{CLIENTS} clients"
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}

Vectors = NDArray[np.float32]

_BATCH_SIZES = (1, 4, 8, 32)


class Setting(NamedTuple):
    # Texts of a similar length that are padded to one batch.
    batch_size: int
    # Whether one call uses all threads. Otherwise as many calls run at once, on one thread each.
    shares_threads: bool
    fuses_graph: bool = False


class Embedder(ABC):
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._best: dict[str, Setting] = {}
        self._clients = ThreadPoolExecutor(CLIENTS)

    def tune(self, case: str, texts: list[str]) -> str:
        """Keeps the fastest of its settings for this case, and describes it."""
        seconds = {}
        for setting in self._settings(case):
            self._best[case] = setting
            self.seconds(case, texts[:4])
            seconds[setting] = self.seconds(case, texts)
        self._best[case] = min(seconds, key=seconds.__getitem__)
        return ", ".join(f"{key}={value}" for key, value in self._best[case]._asdict().items())

    def seconds(self, case: str, texts: list[str]) -> float:
        started = time.perf_counter()
        self.vectors(case, texts)
        return time.perf_counter() - started

    def vectors(self, case: str, texts: list[str]) -> Vectors:
        setting = self._best[case]
        turn = self._turn(setting)

        def embed(batch: list[str]) -> Vectors:
            with turn:
                return self._embed(batch, setting)

        if case == CLIENTS_CASE:
            return np.concatenate(list(self._clients.map(embed, ([text] for text in texts))))
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        starts = range(0, len(texts), setting.batch_size)
        batches = [[texts[index] for index in order[start : start + setting.batch_size]] for start in starts]
        vectors: Vectors = np.concatenate(list(self._clients.map(embed, batches)))[np.argsort(order)]
        return vectors

    def _settings(self, case: str) -> list[Setting]:
        sizes = _BATCH_SIZES if case == LIST_CASE else (1,)
        return [Setting(size, shares) for size, shares in product(sizes, (True, False))]

    def _turn(self, setting: Setting) -> AbstractContextManager[Any]:
        """Keeps the calls from running more threads than there are cores."""
        return threading.Semaphore(1 if setting.shares_threads else self._threads)

    @abstractmethod
    def _embed(self, texts: list[str], setting: Setting) -> Vectors: ...


class Ours(Embedder):
    def __init__(self, model: str, precision: str, threads: int) -> None:
        from npu_runtime import LLM, PoolingParams

        super().__init__(threads)
        self._llm = LLM(model, platform="cpu", **our_settings(precision))
        self._params = PoolingParams(truncate_prompt_tokens=-1)

    def tune(self, case: str, texts: list[str]) -> str:
        super().tune(case, texts)
        return "the defaults"

    def score(self, reranker: str, query: str, documents: list[str]) -> Vectors:
        from npu_runtime import LLM

        return LLM(reranker, platform="cpu").score(query, documents, self._params, use_tqdm=False)

    def _settings(self, case: str) -> list[Setting]:
        return [Setting(batch_size=1 << 30, shares_threads=True)]

    def _turn(self, setting: Setting) -> AbstractContextManager[Any]:
        return nullcontext()

    def _embed(self, texts: list[str], setting: Setting) -> Vectors:
        return self._llm.embed(texts, self._params, use_tqdm=False)


class SentenceTransformers(Embedder):
    def __init__(self, model: str, precision: str, threads: int) -> None:
        from sentence_transformers import SentenceTransformer

        super().__init__(threads)
        self._model = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": precision})

    def score(self, reranker: str, query: str, documents: list[str]) -> Vectors:
        from sentence_transformers import CrossEncoder

        scores: Vectors = CrossEncoder(reranker, device="cpu").predict([(query, each) for each in documents])
        return scores

    def _embed(self, texts: list[str], setting: Setting) -> Vectors:
        import torch

        # OpenMP keeps this count for each calling thread.
        torch.set_num_threads(self._threads if setting.shares_threads else 1)
        vectors: Vectors = self._model.encode(texts, batch_size=len(texts), show_progress_bar=False)
        return vectors


class OnnxRuntime(Embedder):
    """With mean pooling and the norm in NumPy, since the ONNX file ends at the hidden states."""

    def __init__(self, model: str, precision: str, longest: int, threads: int) -> None:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        super().__init__(threads)
        self._file = hf_hub_download(model, ONNX_FILES[precision])
        self._tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        self._tokenizer.enable_truncation(longest)
        self._tokenizer.enable_padding()
        self._sessions = {each: _session(self._file, *each) for each in product({1, threads}, (False, True))}

    def _settings(self, case: str) -> list[Setting]:
        return [
            each._replace(fuses_graph=fuses) for each in super()._settings(case) for fuses in (False, True)
        ]

    def _embed(self, texts: list[str], setting: Setting) -> Vectors:
        encodings = self._tokenizer.encode_batch_fast(texts)
        token_ids = np.array([each.ids for each in encodings])
        mask = np.array([each.attention_mask for each in encodings])
        inputs = {"input_ids": token_ids, "attention_mask": mask, "token_type_ids": np.zeros_like(token_ids)}
        session = self._sessions[self._threads if setting.shares_threads else 1, setting.fuses_graph]
        sums = (mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[:, 0]
        vectors: Vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors


def our_settings(precision: str) -> dict[str, str]:
    return {"quantization": precision} if precision == "int8" else {"dtype": precision}


def _session(file: str, threads: int, fuses_graph: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    graph = _fused(file) if fuses_graph else Path(file).read_bytes()
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


@cache
def _fused(file: str) -> bytes:
    """By ONNX Runtime's optimiser for transformers, which fuses more than a session does by itself."""
    from onnxruntime.transformers.optimizer import optimize_model

    graph: bytes = optimize_model(file, model_type="bert").model.SerializeToString()
    return graph
