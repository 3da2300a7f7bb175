"""What a user gives a head to learn from: conversations for the model to go on with, and documents."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_runtime.errors import ConfigError, InvalidRequestError
from npu_runtime.validation import check_utf8, parse_json_object

Messages = list[dict[str, str]]

_JSON_LINES = (".jsonl", ".ndjson", ".json")
# The start of a list, or of an object that is spread over several lines.
_OTHER_JSON = re.compile(r"\s*(\[\s*\{|\{[ \t]*\n)")
# Paragraphs are joined or cut into passages of about this many characters.
_PASSAGE_CHARACTERS = 1500
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Material:
    conversations: list[Messages] = field(default_factory=list)  # each ends with a turn of the user
    passages: list[str] = field(default_factory=list)


def read_material(paths: list[Path], prompts: list[str]) -> Material:
    material = Material([[_from_user(prompt)] for prompt in prompts])
    for path in paths:
        own = _read_file(path)
        if not (own.conversations or own.passages):
            raise ConfigError(f"{path} holds no text")
        material.conversations.extend(own.conversations)
        material.passages.extend(own.passages)
    return material


def _read_file(path: Path) -> Material:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as cause:
        raise ConfigError(f"cannot read {path} as UTF-8 text: {cause}") from None
    if "\0" in text:
        raise ConfigError(f"{path} has NUL bytes, as UTF-16 and binary files do; save it as UTF-8 text")
    if path.suffix.lower() not in _JSON_LINES:
        return Material(passages=list(_passages_of(text)))
    if _OTHER_JSON.match(text):
        raise ConfigError(f"{path} must hold JSON lines: one whole object on each line, and no outer list")
    material = Material()
    # JSON may hold other line separators than this one inside its strings.
    for number, line in enumerate(text.split("\n"), start=1):
        # Files that were joined keep their byte order marks.
        entry = line.removeprefix("\ufeff")
        if entry.strip():
            _add_entry(material, entry, f"line {number} of {path}")
    return material


def _add_entry(material: Material, line: str, where: str) -> None:
    entry = parse_json_object(line, where, ConfigError)
    if isinstance(entry.get("messages"), list):
        material.conversations.append(_conversation(entry["messages"], where))
    elif isinstance(entry.get("prompt"), str):
        if entry["prompt"].strip():
            material.conversations.append([_from_user(_checked(entry["prompt"], where))])
    elif isinstance(entry.get("text"), str):
        material.passages.extend(_passages_of(_checked(entry["text"], where)))
    else:
        raise ConfigError(f"{where} needs 'messages' as a list, or 'prompt' or 'text' as a string")


def _conversation(given: list[Any], where: str) -> Messages:
    """The text of a logged chat up to the user's last turn. Calls of tools and images are left out."""
    messages = []
    for message in given:
        if not isinstance(message, dict):
            raise ConfigError(f"{where}: each of 'messages' must be an object with 'role' and 'content'")
        content = message.get("content")
        if isinstance(content, list):
            texts = (part.get("text") for part in content if isinstance(part, dict))
            content = "\n".join(text for text in texts if isinstance(text, str))
        role = _ROLES.get(str(message.get("role")).lower())
        if role and content and isinstance(content, str):
            messages.append({"role": role, "content": _checked(content, where)})
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages:
        raise ConfigError(f"{where}: 'messages' has no text with the role 'user'")
    return messages


def _from_user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def _checked(text: str, where: str) -> str:
    try:
        return check_utf8(text, "a text")
    except InvalidRequestError as cause:
        raise ConfigError(f"{where}: {cause}") from None


def _passages_of(text: str) -> Iterator[str]:
    passage = ""
    for paragraph in _short_paragraphs(re.split(r"\n[ \t]*\n", text)):
        if passage and len(passage) + len(paragraph) > _PASSAGE_CHARACTERS:
            yield passage
            passage = ""
        passage += f"\n\n{paragraph}" if passage else paragraph
    if passage:
        yield passage


def _short_paragraphs(paragraphs: Iterable[str]) -> Iterator[str]:
    for paragraph in filter(str.strip, paragraphs):
        for start in range(0, len(paragraph), _PASSAGE_CHARACTERS):
            yield paragraph[start : start + _PASSAGE_CHARACTERS].strip("\n")
