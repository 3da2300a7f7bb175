"""Builds Kimi's tokenizer from its tiktoken.model, without the `tiktoken` package or the checkpoint's code.

The file holds only the ordinary tokens. Kimi's code has the rest: how a text is split, and the ids that are
reserved for special tokens.
"""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from npu_runtime.errors import ConfigError
from npu_runtime.validation import quote, read_json_object

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_PIECES = (
    r"\p{Han}+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_KIMI_CLASSES = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")
_RESERVED_TOKENS = 256


def read_kimi_tokenizer(path: Path) -> Tokenizer:
    settings_path = path.with_name("tokenizer_config.json")
    settings = read_json_object(settings_path)
    if not _names_kimi(settings):
        raise ConfigError(
            f"{path} does not say how a text is split, and {settings_path.name} does not name Kimi's "
            "tokenizer, which is the only one known here; add a tokenizer.json"
        )
    vocabulary = _read_vocabulary(path)
    # As in tiktoken, a piece that is a token is not merged from its bytes.
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges_of(vocabulary), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("|".join(_KIMI_PIECES)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    added = _added_tokens(settings, len(vocabulary))
    tokenizer.add_tokens([added[token_id] for token_id in sorted(added)])
    for token_id, token in added.items():
        if tokenizer.token_to_id(token.content) != token_id:
            raise ConfigError(
                f"{settings_path} gives {quote(token.content)} the id {token_id}, which does not fit the "
                f"{len(vocabulary)} tokens of {path.name}"
            )
    return tokenizer


def _names_kimi(settings: dict[str, Any]) -> bool:
    match settings.get("auto_map"):
        case {"AutoTokenizer": [str(name), *_]} | [str(name), *_]:
            # The name may start with the repository that holds the code.
            return name.endswith(_KIMI_CLASSES)
    return bool(settings.get("tokenizer_class") == "TikTokenTokenizer")


def _read_vocabulary(path: Path) -> dict[str, int]:
    """Each line has a token's bytes in base64, and its id. The result spells a byte as one character."""
    alphabet = bytes_to_unicode()
    vocabulary = {}
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            encoded, token_id = line.split()
            token = base64.b64decode(encoded, validate=True)
            vocabulary[token.decode("latin-1").translate(alphabet)] = int(token_id)
        except ValueError:
            raise ConfigError(f"{path} is damaged: line {number} is not a token and its id") from None
    if set(vocabulary.values()) != set(range(len(vocabulary))) or set(alphabet.values()) - vocabulary.keys():
        raise ConfigError(f"{path} is damaged: it lacks some ids, or the token of some byte")
    return vocabulary


def _merges_of(vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins whichever neighbours make the token with the lowest id."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _added_tokens(settings: dict[str, Any], first_id: int) -> dict[int, AddedToken]:
    """tiktoken matches these exactly, whatever the settings say of the spaces around them."""
    added = {
        token_id: AddedToken(f"<|reserved_token_{token_id}|>", special=True, normalized=False)
        for token_id in range(first_id, first_id + _RESERVED_TOKENS)
    }
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        is_special = bool(token.get("special"))
        added[int(token_id)] = AddedToken(token["content"], special=is_special, normalized=False)
    return added
