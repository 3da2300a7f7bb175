"""`triton-npu init`: writes a model repository to edit."""

import argparse
import shlex
from typing import Any

from npu_runtime.cli.arguments import user_path
from npu_runtime.config import config_for, local_folder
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
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id, a folder, or a model.json")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    config = config_for(arguments.model).with_folders(lambda model: str(local_folder(model) or model))
    try:
        if folder.exists() and any(folder.iterdir()):
            raise ConfigError(f"{folder} is not empty")
        write_repository(folder, config)
    except OSError as cause:
        raise ConfigError(f"cannot write {folder}: {cause.strerror or cause}") from None
    print(f"The settings are in {folder / MODEL_NAME / '1' / 'model.json'}. To serve them:\n")
    print("  " + shlex.join(["triton-npu", "serve", "--model-repository", str(folder)]))
