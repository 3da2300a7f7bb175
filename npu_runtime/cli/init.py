"""`triton-npu init`: writes a model repository to edit."""

import argparse
import shlex
from typing import Any

from npu_runtime.cli.arguments import user_path
from npu_runtime.cli.setting_flags import add_model_argument, add_setting_flags, config_from
from npu_runtime.config import local_folder, with_absolute_paths
from npu_runtime.errors import ConfigError
from npu_runtime.triton.repository import MODEL_NAME, write_repository


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "init",
        help="write a model repository",
        description="Writes the repository that `serve MODEL` would serve. It downloads nothing.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", metavar="DIR", type=user_path, help="a new or empty folder")
    add_model_argument(parser)
    add_setting_flags(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    config = with_absolute_paths(config_from(arguments))
    # This refuses a path that is no folder.
    for name in filter(None, [config.model, config.tokenizer, config.head_name]):
        local_folder(name)
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty")
        write_repository(folder, config)
    except OSError as cause:
        raise ConfigError(f"cannot write {folder}: {cause.strerror or cause}") from None
    print(f"The settings are in {folder / MODEL_NAME / '1' / 'model.json'}. To serve them:\n")
    print("  " + shlex.join(["triton-npu", "serve", "--model-repository", str(folder)]))
