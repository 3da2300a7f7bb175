"""`triton-npu train-mtp`: makes a draft head for a model that ships without one."""

import argparse
import json
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from npu_runtime.cli.arguments import positive_count, positive_number, read_prompts, user_path
from npu_runtime.config import config_for


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "train-mtp",
        help="train a draft head from the model's own text",
        description="Trains an MTP head by self-distillation. Run it again to resume, or for more minutes.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id, a folder, or a model.json")
    parser.add_argument("out", metavar="OUT", type=user_path, help="the head's folder")
    parser.add_argument("--minutes", type=positive_number, default=60, help="over all runs; default: 60")
    parser.add_argument(
        "--draft-vocab-size", type=positive_count, default=8192, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--prompts",
        type=user_path,
        metavar="FILE",
        help="one on each line; default: the model writes its own",
    )
    parser.add_argument(
        "--texts",
        type=user_path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="documents as plain text, or logs as JSON lines (.jsonl) with 'messages', 'prompt' or 'text'",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    config, seconds, folder = config_for(arguments.model), arguments.minutes * 60, arguments.out
    prompts = read_prompts(arguments.prompts) if arguments.prompts else []
    # Imported here, since `serve` has no use for torch.
    from npu_runtime.platforms.host import reuse_freed_memory
    from npu_runtime.training.material import read_material
    from npu_runtime.training.train import Training

    reuse_freed_memory()
    material = read_material(arguments.texts, prompts)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("loading", total=seconds)

        def report(spent: float, activity: str) -> None:
            bar.update(task, completed=spent, description=activity)

        outcome = Training(config, folder, seconds, arguments.draft_vocab_size, material, report).run()
        report(seconds, "done")
    setting = json.dumps({"method": "auto", "model": str(folder.absolute())})
    print(
        f"The head learnt from {outcome.tokens:,} tokens. Its first draft is the likeliest token in "
        f"{outcome.agreement:.0%} of held-out text, and in {outcome.other_agreement:.0%} of answers to other "
        "kinds of request. To use it, add to model.json:\n\n"
        f'  "speculative_config": {setting}'
    )
