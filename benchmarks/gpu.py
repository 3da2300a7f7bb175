"""The `cuda` platform beside `transformers`, on random weights: `python -m benchmarks.gpu CONFIG_JSON`."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, StoppingCriteriaList

from benchmarks.model_work import ModelWork
from benchmarks.workloads import QUANTIZATIONS, Case, Rows, markdown_table, paired_ratio
from npu_runtime import EngineConfig, SamplingParams
from npu_runtime.engine.engine import Engine
from npu_runtime.platforms.cuda.platform import CudaDevice, CudaPlatform
from npu_runtime.platforms.registry import PLATFORMS

_STREAMS = 64
_LONGEST = 4352
_CACHE_BLOCKS = 3000
# `transformers` may capture its graph anew for each call's cache.
_UNTIMED_STEPS = 4
_TOP_P = {"temperature": 0.7, "top_p": 0.9}


class Work(NamedTuple):
    case: Case
    is_sampled: bool = False
    # `transformers` compiles anew for each shape of a decode step, so it skips some cases.
    has_peer: bool = True


WORKS = [
    Work(Case("1 stream", 1, 128, 64)),
    Work(Case(f"{_STREAMS} streams", _STREAMS, 512, 32)),
    Work(Case(f"{_STREAMS} streams, top-p", _STREAMS, 512, 32), is_sampled=True),
    Work(Case("1 stream at 4,096 tokens", 1, 4096, 64), has_peer=False),
    Work(Case("Prefill of 128", 1, 128, 0)),
    Work(Case("Prefill of 2,048", 1, 2048, 0)),
]


class Timed(Protocol):
    def seconds(self, work: Work, prompts: Rows) -> float:
        """Of the decode steps, or of the prefill in a case that has none."""


class _WithoutKernels(CudaDevice):
    runs_kernels = False


class Ours:
    def __init__(self, folder: Path, platform: str, bits: int = 16) -> None:
        settings = {
            "model": folder,
            "platform": platform,
            "max_num_seqs": _STREAMS,
            "max_model_len": _LONGEST,
            "num_gpu_blocks_override": _CACHE_BLOCKS,
            "enable_prefix_caching": False,
        }
        self.engine = Engine(EngineConfig.model_validate(settings | QUANTIZATIONS[bits]))

    def seconds(self, work: Work, prompts: Rows) -> float:
        engine = self.engine
        steps = work.case.decode_steps
        # The first streams decode while the later ones prefill, and must still be there afterwards.
        keys = {"temperature": 0, "max_tokens": 1 + 4 * steps, "ignore_eos": True}
        params = SamplingParams.model_validate(keys | (_TOP_P if work.is_sampled else {}))
        started = time.perf_counter()
        requests = [engine.intake.accept(prompt, params)[0] for prompt in prompts]
        for request in requests:
            engine.add(request)
        while not all(request.sequence.num_generated for request in requests):
            engine.step()
        if not steps:
            return time.perf_counter() - started
        # From here on, each step starts and ends with another in flight.
        engine.step()
        generated = sum(request.sequence.num_generated for request in requests)
        started = time.perf_counter()
        for _ in range(steps):
            engine.step()
        seconds = time.perf_counter() - started
        if sum(request.sequence.num_generated for request in requests) != generated + steps * len(prompts):
            raise RuntimeError("a step did not give each stream one token")
        for request in requests:
            engine.remove(request)
        while engine.has_work:
            engine.step()
        torch.cuda.synchronize()
        return seconds


class Transformers:
    """With a static cache, `generate` compiles its decode step and replays it as a CUDA graph."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def seconds(self, work: Work, prompts: Rows) -> float:
        steps = work.case.decode_steps
        first = _UNTIMED_STEPS if steps else 0
        token_times: list[float] = []

        def note_time(token_ids: torch.Tensor, scores: object) -> torch.Tensor:
            if len(token_times) in (first, first + steps):
                torch.cuda.synchronize()
            token_times.append(time.perf_counter())
            return token_ids.new_zeros(len(token_ids), dtype=torch.bool)

        started = time.perf_counter()
        token_ids = torch.tensor(prompts, device="cuda")
        self._model.generate(
            token_ids,
            attention_mask=torch.ones_like(token_ids),
            max_new_tokens=1 + first + steps,
            eos_token_id=None,
            cache_implementation="static" if steps else None,
            stopping_criteria=StoppingCriteriaList([note_time]),
            **({"do_sample": True, "top_k": 0, **_TOP_P} if work.is_sampled else {}),
        )
        return token_times[-1] - (token_times[first] if steps else started)


def write_random_model(config_file: Path, layers: int | None, folder: Path) -> Any:
    """Returns the model too, on the GPU."""
    keys = json.loads(config_file.read_text(encoding="utf-8"))
    keys = keys.get("text_config", keys)
    if layers:
        keys["num_hidden_layers"] = layers
        if "layer_types" in keys:
            del keys["layer_types"][layers:]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**keys), dtype=torch.bfloat16)
    model.save_pretrained(folder, save_original_format=False)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(keys["vocab_size"])}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model.eval()


def copy_bandwidth() -> float:
    """Bytes read and written in a second."""
    source = torch.rand(1 << 28, device="cuda")
    target = source.clone()
    copies = 20
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(copies):
        target.copy_(source)
    torch.cuda.synchronize()
    return 2 * copies * source.nbytes / (time.perf_counter() - started)


def measure(contenders: dict[str, Timed], work: Work, vocab_size: int, rounds: int) -> dict[str, list[float]]:
    """Each contender's tokens per second in each round, after one round that compiles."""
    case = work.case
    names = [name for name, each in contenders.items() if work.has_peer or isinstance(each, Ours)]
    tokens = case.streams * (case.decode_steps or case.prompt_tokens)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(1 + rounds):
        prompts = case.tokens(case.prompt_tokens, vocab_size, f"{case.name} {turn}")
        for name in names if turn % 2 else names[::-1]:
            rates[name].append(tokens / contenders[name].seconds(work, prompts))
    return {name: own[1:] for name, own in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a released model's config.json")
    parser.add_argument("--layers", type=int, help="keep only this many")
    parser.add_argument("--rounds", type=int, default=5)
    others = ["transformers", "pytorch", "int8", "int4"]
    parser.add_argument("--against", nargs="*", choices=others, default=others[:2])
    arguments = parser.parse_args()
    device = _WithoutKernels(torch.cuda, torch.device("cuda", 0))
    PLATFORMS["pytorch"] = lambda config, model: CudaPlatform(config, model, device)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_random_model(arguments.config, arguments.layers, folder)
        ours = Ours(folder, "cuda")
        contenders: dict[str, Timed] = {"ours": ours}
        for other in arguments.against:
            if other == "transformers":
                contenders[other] = Transformers(model)
            elif other == "pytorch":
                contenders[other] = Ours(folder, "pytorch")
            else:
                contenders[other] = Ours(folder, "cuda", bits=int(other.removeprefix("int")))

    rows = []
    for work in WORKS:
        rates = measure(contenders, work, model.config.vocab_size, arguments.rounds)
        ratios = [
            paired_ratio(rates["ours"], rates[name]) if name in rates else "-" for name in arguments.against
        ]
        rows.append([work.case.name, f"{statistics.median(rates['ours']):.0f}", *ratios])
        print(*rows[-1], sep=", ", file=sys.stderr)
    print(markdown_table(["Work", "Tokens/s", *(f"Over {name}" for name in arguments.against)], rows))
    bandwidth = copy_bandwidth()
    limit = bandwidth / ModelWork(ours.engine.runner.model).token_bytes()
    print(f"{ours.engine.runner.platform.describe()}, torch {torch.__version__}")
    print(f"A copy moves {bandwidth / 1e12:.2f} TB/s, which would allow one stream {limit:.0f} tokens/s")


if __name__ == "__main__":
    main()
