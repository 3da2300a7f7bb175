"""`triton-npu generate`: one answer from the engine, without Triton."""

import argparse
import io
import sys
import time
from typing import Any

from npu_runtime.cli.setting_flags import add_model_argument, add_setting_flags, config_from
from npu_runtime.errors import ConfigError
from npu_runtime.garbage import collector_paused
from npu_runtime.sampling.params import SamplingParams


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "generate",
        help="stream one answer, without Triton",
        description="Streams one answer to standard output, and its speed to standard error.",
        allow_abbrev=False,
    )
    add_model_argument(parser)
    prompt = parser.add_argument(
        "prompt", metavar="PROMPT", help="a chat message, if the model has a chat template"
    )
    # After --model, the only word is the prompt, but argparse takes it for MODEL.
    prompt.required = False
    parser.add_argument(
        "--raw", action="store_true", help="continue PROMPT as it is, without the chat template"
    )
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--temperature", type=float, default=0, metavar="T", help="default: 0, which is greedy"
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes a sampled answer repeatable")
    parser.add_argument("--lora-name", metavar="NAME", help="the LoRA adapter to answer with")
    add_setting_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    params = SamplingParams(
        max_tokens=arguments.max_tokens,
        temperature=arguments.temperature,
        seed=arguments.seed,
        lora_name=arguments.lora_name,
    )
    if arguments.prompt is None:
        if arguments.model is None or "model" not in arguments.settings:
            raise ConfigError("give MODEL and PROMPT")
        arguments.prompt = arguments.model
        arguments.model = None
    config = config_from(arguments)
    # Imported here, since the other commands have no use for torch.
    with collector_paused():
        from npu_runtime.llm import LLM

    llm = LLM(config)
    prompt = arguments.prompt
    if prompt and llm.has_chat_template and not arguments.raw:
        prompt = [{"role": "user", "content": prompt}]

    if isinstance(sys.stdout, io.TextIOWrapper):
        # The model may write characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    started = time.perf_counter()
    arrivals = []
    for part in llm.stream(prompt, params):
        arrivals += [time.perf_counter()] * len(part.token_ids)
        print(part.text, end="", flush=True)
    print(flush=True)
    summary = f"{len(arrivals)} tokens, the first after {(arrivals[0] - started) * 1000:.0f} ms"
    if arrivals[-1] > arrivals[0]:
        summary += f", then {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s"
    print(summary, file=sys.stderr)
