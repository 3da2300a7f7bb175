"""`auto` beside the lookups of llama.cpp and ik_llama.cpp, interleaved. See docs/performance.md."""

import argparse
import json
import random
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import Request, urlopen

from benchmarks.speculation import (
    Trial,
    add_trial_arguments,
    length_before_loop,
    plan_trials,
    speed_up,
    start,
    table_rows_of,
    without_loops,
)
from benchmarks.workloads import markdown_table
from npu_runtime import EngineConfig
from npu_runtime.engine.engine import Engine

_OURS = "auto"
_START_SECONDS = 120
_ANSWER_SECONDS = 300
# Until the threads of the contender before have stopped spinning.
_PAUSE_SECONDS = 0.1


class Timing(NamedTuple):
    """Of the tokens after an answer's first."""

    seconds: float
    tokens: int


class LlamaServer:
    """Both peers have their lookups in `llama-server`, which also times its own decoding."""

    def __init__(self, command: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        words = [*shlex.split(command), "--host", "127.0.0.1", "--port", str(port)]
        self._process = subprocess.Popen(words, stdout=self._log, stderr=self._log)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                urlopen(f"{self._url}/health", timeout=1).close()
            except OSError:
                time.sleep(0.2)
            else:
                return
        self._log.seek(0)
        raise SystemExit(f"{self._process.args!r} did not start:\n{self._log.read()}")

    def length_before_loop(self, prompt: list[int], max_tokens: int) -> int:
        """A peer rounds in its own way, so its answer may loop elsewhere than ours."""
        answer = self._complete(prompt, max_tokens)
        token_ids = self._post("tokenize", {"content": answer["content"]})["tokens"]
        length = length_before_loop(prompt, token_ids)
        return max(length, 2) if length < len(token_ids) else max_tokens

    def decode(self, prompt: list[int], max_tokens: int) -> Timing:
        timings = self._complete(prompt, max_tokens)["timings"]
        return Timing(timings["predicted_ms"] / 1000, timings["predicted_n"] - 1)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()

    def _complete(self, prompt: list[int], max_tokens: int) -> Any:
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k", "temperature"]}
        return self._post("completion", {"prompt": prompt, "n_predict": max_tokens, **greedy})

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = Request(f"{self._url}/{route}", json.dumps(body).encode(), headers)
        with urlopen(request, timeout=_ANSWER_SECONDS) as response:
            return json.load(response)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser)
    parser.add_argument("--head", help="a folder from train-mtp")
    parser.add_argument(
        "--peer",
        type=Path,
        action="append",
        required=True,
        metavar="FILE",
        help="has the command of a plain llama-server, and then a line with the further flags of each mode",
    )
    return parser.parse_args()


def decode(engine: Engine, trial: Trial) -> Timing:
    (request,) = start(engine, trial)
    began = time.perf_counter()
    while engine.has_work:
        engine.step()
    return Timing(time.perf_counter() - began, request.sequence.num_generated - 1)


def start_peer(path: Path, servers: ExitStack) -> dict[str, LlamaServer]:
    """The first one has no lookup, so it can find an answer's loop without remembering the answer."""
    command, *modes = path.read_text(encoding="utf-8-sig").strip().splitlines()
    started = {}
    for flags in ["", *modes]:
        server = servers.enter_context(closing(LlamaServer(f"{command} {flags}")))
        server.wait_until_ready()
        started[f"{path.stem} {flags}".strip()] = server
    return started


def run_trial(
    trial: Trial, plain: Engine, ours: Engine, peers: list[dict[str, LlamaServer]]
) -> dict[str, Timing]:
    tokenizer = plain.tokenizer
    prompt = tokenizer.encode(tokenizer.chat_prompt([{"role": "user", "content": trial.prompts[0]}]))
    max_tokens = trial.params[0].max_tokens
    assert max_tokens
    turns: dict[str, Callable[[], Timing]] = {_OURS: partial(decode, ours, without_loops(plain, trial))}
    for modes in peers:
        length = next(iter(modes.values())).length_before_loop(prompt, max_tokens)
        turns |= {name: partial(server.decode, prompt, length) for name, server in modes.items()}
    timings = {}
    for name in random.sample(list(turns), len(turns)):
        time.sleep(_PAUSE_SECONDS)
        timings[name] = turns[name]()
    return timings


def main() -> None:
    arguments = parse_arguments()
    common = {"model": arguments.model, "max_model_len": 4096}
    drafts = {"speculative_config": {"method": "auto", "model": arguments.head}}
    plain = Engine(EngineConfig.model_validate(common))
    ours = Engine(EngineConfig.model_validate(common | drafts))
    trials = [each for each in plan_trials(arguments) if each.is_one_free_greedy_answer]
    rows: defaultdict[str, list[dict[str, Timing]]] = defaultdict(list)
    with ExitStack() as servers:
        peers = [start_peer(path, servers) for path in arguments.peer]
        for number, trial in enumerate(trials):
            print(f"trial {number + 1} of {len(trials)}", file=sys.stderr)
            timings = run_trial(trial, plain, ours, peers)
            for row in table_rows_of(trial):
                rows[row].append(timings)

    def lead_over(name: str, results: list[dict[str, Timing]]) -> str:
        """The answers may differ in length, so the peer's time is scaled to our number of tokens."""
        theirs = [each[name].seconds / max(each[name].tokens, 1) * each[_OURS].tokens for each in results]
        return speed_up(theirs, [each[_OURS].seconds for each in results])

    table = [[name, *(lead_over(name, each) for each in rows.values())] for modes in peers for name in modes]
    print(markdown_table(["`auto` over", *rows], table))


if __name__ == "__main__":
    main()
