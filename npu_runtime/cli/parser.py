"""A command's parser, which also reads the spellings of flags that vLLM takes."""

import argparse
import difflib
import re
from collections.abc import Sequence
from typing import Any

from npu_runtime.cli.setting_flags import SetKey, SetObject

# As for argparse, a word with a space in its name is no flag, and may be a prompt.
_FLAG = re.compile(r"(?P<name>--?[a-zA-Z][\w-]*)(?P<inner>\.[\w.-]+)?(?P<value>=.*)?", re.DOTALL)


class CommandParser(argparse.ArgumentParser):
    """Takes `--max_model_len`, `--enforce-eager=false` and `--speculative-config.method`."""

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str], namespace: Any = None
    ) -> tuple[argparse.Namespace, list[str]]:
        words = list(args)
        end_of_flags = words.index("--") if "--" in words else len(words)
        words[:end_of_flags] = map(self._respell, words[:end_of_flags])
        arguments, unknown = super().parse_known_args(words, namespace)
        for word in unknown:
            self._refuse_near_miss(word.partition("=")[0])
        return arguments, unknown

    def _respell(self, word: str) -> str:
        found = _FLAG.fullmatch(word)
        if not found:
            return word
        name = found["name"].replace("_", "-")
        value = found["value"] or ""
        action = self._option_string_actions.get(name)
        if action is None:
            return word
        if found["inner"]:
            if not isinstance(action, SetObject):
                self.error(f"{name} takes no JSON object, so it has no key {found['inner'][1:]!r}")
            return self._add_inner_flag(action, found["inner"].replace("-", "_")) + value
        if isinstance(action, SetKey) and action.nargs == 0 and value.lower() in ("=true", "=false"):
            return name if value.lower() == "=true" else _opposite(name)
        return name + value

    def _add_inner_flag(self, outer: SetObject, inner_keys: str) -> str:
        """An object may have any keys, so their flags are made when they are met."""
        flag = outer.option_strings[0] + inner_keys
        if flag not in self._option_string_actions:
            self.add_argument(flag, action=SetObject, key=outer.key + inner_keys, help=argparse.SUPPRESS)
        return flag

    def _refuse_near_miss(self, word: str) -> None:
        if word.startswith("--"):
            for nearest in difflib.get_close_matches(word[:64].lower(), self._option_string_actions, 1, 0.75):
                self.error(f"unrecognized arguments: {word}; the nearest flag is {nearest}")


def _opposite(flag: str) -> str:
    return flag.replace("--no-", "--", 1) if flag.startswith("--no-") else flag.replace("--", "--no-", 1)
