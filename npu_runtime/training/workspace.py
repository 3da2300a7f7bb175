"""A head's folder while it is made. Files are replaced whole, so a run may be stopped at any moment."""

import json
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from npu_runtime.errors import ConfigError
from npu_runtime.speculation.head_format import HeadConfig
from npu_runtime.training.recorder import Text
from npu_runtime.validation import Settings, quote, read_json_object


class Spent(Settings):
    subject = "the head's progress.json"
    error = ConfigError

    model: str
    revision: str | None = None
    hf_overrides: dict[str, Any] = Field(default_factory=dict)
    # A run that was begun for a head of version 1 has none, and stays such a run.
    taps: tuple[int, ...] = ()
    writing_seconds: float = 0
    learning_seconds: float = 0


class Workspace:
    def __init__(
        self,
        folder: Path,
        model: str,
        revision: str | None = None,
        hf_overrides: dict[str, Any] | None = None,
        taps: tuple[int, ...] = (),
    ) -> None:
        """The texts hold hidden states, so a run resumes only with the model that wrote them."""
        self._folder = folder
        self._work = folder / "training"
        fresh = Spent(model=model, revision=revision, hf_overrides=hf_overrides or {}, taps=taps)
        self.spent = fresh
        if (self._work / "progress.json").exists():
            self.spent = Spent.model_validate(read_json_object(self._work / "progress.json"))
        elif folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ConfigError(f"{folder} is neither empty nor a training run that can be resumed")
        if self.spent.model != model:
            raise ConfigError(f"{folder} holds a run for the model {quote(self.spent.model)}")
        for key in ("revision", "hf_overrides"):
            if (saved := getattr(self.spent, key)) != getattr(fresh, key):
                raise ConfigError(f"{folder} holds a run with another {key!r}, which was {quote(saved)}")

    def add_time(self, writing: float = 0, learning: float = 0) -> None:
        self.spent = self.spent.model_copy(
            update={
                "writing_seconds": self.spent.writing_seconds + writing,
                "learning_seconds": self.spent.learning_seconds + learning,
            }
        )
        _write(self._work / "progress.json", json.dumps(self.spent.model_dump()).encode())

    def texts(self) -> list[Text]:
        texts: list[Text] = []
        for shard in map(_read, self._shards()):
            lengths = shard["lengths"].tolist()
            # A run for a head of version 1 has no taps.
            tokens, width = shard["hidden"].shape
            shard.setdefault("tapped", torch.zeros(tokens, 0, width, dtype=torch.uint8))
            texts += map(Text, *(shard[name].split(lengths) for name in Text._fields))
        return texts

    def text_bytes(self) -> int:
        return sum(shard.stat().st_size for shard in self._shards())

    def add_texts(self, texts: list[Text]) -> None:
        if texts:
            joined = Text(*map(torch.cat, zip(*texts, strict=True)))
            lengths = torch.tensor([len(text.token_ids) for text in texts])
            shard = save(joined._asdict() | {"lengths": lengths})
            # After the last one, since an earlier one may have been deleted.
            number = max((int(path.stem[-5:]) + 1 for path in self._shards()), default=0)
            _write(self._work / f"texts-{number:05}.safetensors", shard)

    def token_states(self) -> Tensor | None:
        path = self._work / "token-states.safetensors"
        return _read(path)["states"] if path.exists() else None

    def save_token_states(self, states: Tensor) -> None:
        _write(self._work / "token-states.safetensors", save({"states": states}))

    def parameters(self) -> dict[str, Tensor] | None:
        path = self._work / "parameters.safetensors"
        return _read(path) if path.exists() else None

    def save_head(
        self, config: HeadConfig, parameters: dict[str, Tensor], vocabulary: dict[str, Tensor]
    ) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in parameters.items()}
        _write(self._work / "parameters.safetensors", save(tensors))
        tensors.pop("token_state_fc.weight", None)
        _write(self._folder / "model.safetensors", save(tensors | vocabulary))
        keys = config.model_dump(exclude_defaults=True)
        _write(self._folder / "config.json", json.dumps(keys, indent=2).encode())

    def _shards(self) -> list[Path]:
        return sorted(self._work.glob(f"texts-{'[0-9]' * 5}.safetensors"))


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as cause:
        raise ConfigError(f"{path} is damaged, so delete it and run the command again: {cause}") from None


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_bytes(content)
        path.with_suffix(".partial").replace(path)
    except OSError as cause:
        raise ConfigError(f"cannot write {path}: {cause.strerror}") from None
