"""Describes a download from a hub, without importing its client."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# Among the wanted files, this stands for the weights, whatever their index calls them.
WEIGHTS = "*.safetensors"


class HubSource(NamedTuple):
    """Which commit to fetch, and where to keep it."""

    model: str
    revision: str | None = None
    cache_dir: Path | None = None
    # The file that is fetched first. The commit that it came from gives all the others.
    first_file: str = "config.json"


class Wanted(NamedTuple):
    """What a download is for."""

    files: Sequence[str]
    hf_overrides: Mapping[str, Any]
    checks_model_type: bool = False
