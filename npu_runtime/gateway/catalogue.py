"""The engines of a repository, by the names that clients may use, and their tokenizers."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from npu_runtime.errors import ConfigError
from npu_runtime.request_limits import DEFAULT_LIMITS, RequestLimits
from npu_runtime.triton.engine_files import limits_of, tokenizer_of

if TYPE_CHECKING:
    from npu_runtime.engine.tokenizer import Tokenizer


class Catalogue:
    """Looks at the repository on each call, since Triton may load and reload models."""

    def __init__(self, repository: Path, aliases: Mapping[str, str]) -> None:
        self._repository, self._aliases = repository, aliases
        self._loading = threading.Lock()

    def engines(self) -> dict[str, str]:
        """Triton's name for each."""
        names = sorted({path.parents[1].name for path in self._repository.glob("*/*/model.json")})
        return {**self._aliases, **{name: name for name in names}}

    def limits(self, engine: str) -> RequestLimits:
        try:
            return limits_of(self._repository / engine)
        except ConfigError:
            # Somebody is editing its model.json. The loaded engine still checks its own limits.
            return DEFAULT_LIMITS

    def body_limits(self) -> RequestLimits:
        """The widest among the engines, since only the body names its own."""
        limits = [self.limits(engine) for engine in set(self.engines().values())] or [DEFAULT_LIMITS]
        return RequestLimits(
            max_body_bytes=max(each.max_body_bytes for each in limits),
            max_parameter_depth=max(each.max_parameter_depth for each in limits),
        )

    def tokenizer(self, engine: str) -> "Tokenizer":
        with self._loading:
            return tokenizer_of(self._repository / engine)
