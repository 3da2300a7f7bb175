"""Finds the bytes of a token that holds only part of a character, which no decoder gives as text."""

import re

# A tokenizer with byte fallback has such a token for each byte.
_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = [byte for byte in range(0x100) if byte not in _VISIBLE_BYTES]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(_OTHER_BYTES)
}


def unspelt_bytes(token: str, text: str) -> list[int] | None:
    """Returns the bytes of a vocabulary's `token`, or None if its decoded `text` spells them."""
    if fallback := _FALLBACK_TOKEN.fullmatch(token):
        own = [int(fallback[1], 16)]
    elif _BYTE_OF_CHARACTER.keys() >= set(token):
        own = [_BYTE_OF_CHARACTER[character] for character in token]
    else:
        return None
    return None if bytes(own) == text.encode() else own
