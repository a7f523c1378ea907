"""The bytes of tokens that are only part of a character. As text, every such token reads as U+FFFD."""

import re

from actstore.models.model import Model

# A byte-level tokenizer writes a printable byte as that character, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


def exact_vocabulary(model: Model) -> list[str | bytes]:
    """Each token by id: its text or, where it is not whole characters, its bytes."""
    tokenizer = model.tokenizer
    return [
        _spelled(tokenizer.id_to_token(number) or "", text) if tokenizer and "\ufffd" in text else text
        for number, text in enumerate(model.vocabulary)
    ]


def _spelled(piece: str, text: str) -> str | bytes:
    if fallback := re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece):  # SentencePiece's token for one byte
        content = bytes.fromhex(fallback[1])
    elif set(piece) <= _BYTE_OF.keys():
        content = bytes(map(_BYTE_OF.__getitem__, piece))
    else:
        return text
    is_partial = content != text.encode() and content.decode(errors="replace") == text
    return content if is_partial else text
