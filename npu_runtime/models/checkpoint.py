"""A Hugging Face checkpoint folder: its architecture, stop tokens and safetensors files."""

from pathlib import Path

from npu_runtime.models.architecture import Architecture
from npu_runtime.models.tensor_files import open_tensors
from npu_runtime.validation import read_json_object


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.architecture = Architecture(folder)
        self.eos_token_ids = _as_set(self.architecture.eos_token_id)
        if (folder / "generation_config.json").exists():
            self.eos_token_ids |= _as_set(
                read_json_object(self.folder / "generation_config.json").get("eos_token_id")
            )
        self.tensors = open_tensors(folder, self.architecture.scheme)


def _as_set(token_ids: int | list[int] | None) -> set[int]:
    return {token_ids} if isinstance(token_ids, int) else set(token_ids or ())
