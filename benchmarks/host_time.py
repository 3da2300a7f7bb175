"""The host's time in a decode step: `python -m benchmarks.host_time [--vllm-python PATH]`.

A tiny model with a real tokenizer runs on a device whose replays compute nothing, and answer with the tokens
of an English text. What is left is scheduling, inputs, read-back, detokenizing and handing out each delta.
vLLM gets the same model, prompts and tokens, with its forward pass, logits and sampler taken out.
"""

import argparse
import json
import queue
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.drivers import Driver
from benchmarks.workloads import markdown_table
from npu_runtime import EngineConfig, NpuError, SamplingParams
from npu_runtime.checkpoint.download import model_folder
from npu_runtime.checkpoint.file_names import TOKENIZER_FILES
from npu_runtime.engine.engine import Engine
from npu_runtime.engine.thread import EngineThread, Update
from npu_runtime.platforms.cpu.platform import CpuPlatform
from npu_runtime.platforms.registry import PLATFORMS
from npu_runtime.platforms.traits import ModelShape
from npu_runtime.step import Step

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXT = Path(__file__).parents[1] / "docs" / "architecture.md"
_SIZES, _CONTEXTS, _LONGEST = (1, 16, 64, 256), (128, 4096), 8192
_STEPS, _WARM_STEPS = 48, 4
_DEVICE_SECONDS = 0.005


class Result:
    """Like a tensor on a device, it can be read only once the device is done."""

    def __init__(self, tokens: Tensor, ready_at: float) -> None:
        self._tokens, self._ready_at, self.shape = tokens, ready_at, tokens.shape

    def cpu(self) -> Tensor:
        while time.perf_counter() < self._ready_at:
            pass
        return self._tokens


class IdleDevice(CpuPlatform):
    """Prompts run on the CPU. A replay returns at once, and its result is there `seconds` later."""

    is_asynchronous = True
    seconds = 0.0

    def __init__(self, tokens: list[list[int]], config: EngineConfig, model: ModelShape) -> None:
        super().__init__(config, model)
        self._tokens = torch.tensor(tokens, dtype=torch.float32)[..., None]
        # For each replay, how long the device had nothing to do before it.
        self.idle_seconds: list[float] = []
        self._ready_at = 0.0

    def capture(self, forward: Callable[[Step], object], step: Step) -> Callable[[Step], Any]:
        results = cycle(self._tokens[:, : len(step.token_ids)])

        def replay(step: Step) -> Tensor:
            now = time.perf_counter()
            self.idle_seconds.append(now - self._ready_at)
            self._ready_at = now + self.seconds
            return cast(Tensor, Result(next(results), self._ready_at))

        return replay


class Times(NamedTuple):
    host: float
    device_idle: float


class Ours:
    """On the engine's own thread, as behind Triton."""

    def __init__(self, model: Path, tokens: list[list[int]]) -> None:
        PLATFORMS["idle"] = partial(IdleDevice, tokens)
        sizes = {"cudagraph_capture_sizes": _SIZES}
        keys = {"model": model, "platform": "idle", "max_num_seqs": max(_SIZES), "compilation_config": sizes}
        self._engine = Engine(EngineConfig.model_validate(keys | {"num_gpu_blocks_override": 8192}))
        self._device = cast(IdleDevice, self._engine.runner.platform)

    def time(self, prompts: list[list[int]], device_seconds: float) -> Times:
        """Of a step in which all sequences decode."""
        engine, device, stamps = self._engine, self._device, []
        done: queue.SimpleQueue[tuple[int, list[Update]]] = queue.SimpleQueue()

        def deliver(updates: list[Update]) -> None:
            if len(updates) == len(prompts):
                stamps.append(time.thread_time())
            if len(stamps) == _WARM_STEPS + _STEPS + 1 or (updates and updates[0][0].ended):
                done.put((len(device.idle_seconds), updates))

        device.seconds = device_seconds
        params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
        requests = [engine.intake.accept(prompt, params)[0] for prompt in prompts]
        thread = EngineThread(engine, deliver)
        thread.submit(requests)
        replays, updates = done.get()
        for request in requests:
            thread.cancel(request)
        thread.stop(60)
        if isinstance(updates[0][1], NpuError):
            raise updates[0][1]
        host = (stamps[_WARM_STEPS + _STEPS] - stamps[_WARM_STEPS]) / _STEPS
        return Times(host, statistics.median(device.idle_seconds[replays - _STEPS : replays]))


class Vllm(Driver):
    """Its engine core, worker and output processor share one thread, so no time goes into messages."""

    def __init__(self, python: Path, model: Path, tokens: list[list[int]]) -> None:
        (model / "tokens.json").write_text(json.dumps(tokens))
        environment = {
            "OMP_NUM_THREADS": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            # The runner that vllm-ascend extends. The second prepares its inputs in GPU kernels.
            "VLLM_USE_V2_MODEL_RUNNER": "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        program = [python, Path(__file__).with_name("vllm_host_driver.py")]
        super().__init__(program, [model, max(_SIZES), _LONGEST, model / "tokens.json"], environment)

    def time(self, prompts: list[list[int]]) -> float:
        return float(self._ask(json.dumps([prompts, _STEPS])))


def write_model(folder: Path) -> list[list[int]]:
    """Returns the tokens that it is to answer with, by step and row."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder(_TOKENIZER, TOKENIZER_FILES))
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = LlamaConfig.from_dict(
        sizes | {"vocab_size": len(tokenizer), "max_position_embeddings": _LONGEST}
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    text = tokenizer.encode(_TEXT.read_text())
    return [[text[(37 * row + step) % len(text)] for row in range(max(_SIZES))] for step in range(512)]


def make_prompts(count: int, context: int, source: random.Random) -> list[list[int]]:
    """They share their start, which keeps prefill short, and reach new blocks in different steps."""
    shared = random.Random(context).choices(range(1000, 9000), k=context)
    return [shared + source.choices(range(1000, 9000), k=2 + row % 16) for row in range(count)]


def measure(ours: Ours, vllm: Vllm | None, rounds: int) -> list[list[str]]:
    seconds: defaultdict[tuple[int, int], list[tuple[float, ...]]] = defaultdict(list)
    source = random.Random(0)
    # The first round warms both up, and does not count.
    for _, context, size in product(range(1 + rounds), _CONTEXTS, _SIZES):
        prompts = make_prompts(size, context, source)
        own = ours.time(prompts, 0).host, ours.time(prompts, _DEVICE_SECONDS).device_idle
        seconds[context, size].append((*own, vllm.time(prompts)) if vllm else own)
    rows = []
    for (context, size), (_, *times) in seconds.items():
        medians = [f"{1e3 * statistics.median(column):.2f}" for column in zip(*times, strict=True)]
        ratios = [f"{statistics.median(each[2] / each[0] for each in times):.1f}"] if vllm else []
        rows.append([str(size), f"{context:,}", *medians, *ratios])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", type=Path, metavar="PATH", help="an interpreter that has vLLM")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    header = [
        "Sequences",
        "Context",
        "Host, ms",
        f"Not hidden behind a {1e3 * _DEVICE_SECONDS:.0f} ms device, ms",
    ]
    with tempfile.TemporaryDirectory() as name:
        tokens = write_model(Path(name))
        vllm = Vllm(options.vllm_python, Path(name), tokens) if options.vllm_python else None
        try:
            ours = Ours(Path(name), tokens)
            header += [f"vLLM {vllm.describe()}, ms", "vLLM / ours"] if vllm else []
            print(markdown_table(header, measure(ours, vllm, options.rounds)))
        finally:
            if vllm:
                vllm.close()


if __name__ == "__main__":
    main()
