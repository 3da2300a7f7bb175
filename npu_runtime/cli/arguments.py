"""Types of command-line arguments."""

import argparse
import os
from pathlib import Path

from npu_runtime.errors import ConfigError


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def positive_counts(text: str) -> list[int]:
    return [positive_count(each.strip()) for each in text.split(",")]


def positive_number(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number below a billion")
    return float(text)


def port_number(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def user_path(text: str) -> Path:
    """As in a shell, the `~name` of an unknown user stays as it is. pathlib would raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_prompts(path: Path) -> list[str]:
    try:
        prompts = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as cause:
        raise ConfigError(f"cannot read {path} as UTF-8 text: {cause}") from None
    if not prompts:
        raise ConfigError(f"{path} holds no prompt")
    return prompts
