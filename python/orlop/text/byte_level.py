"""Byte-level BPE, run by the `tokenizers` library."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from orlop.text.pretokenizers import PreTokenizer


def _alphabet() -> list[str]:
    """The character that spells each byte: itself if it is visible, else the next from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    spare = itertools.count(0x100)
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


ALPHABET = _alphabet()
_BYTES = {character: bytes([byte]) for byte, character in enumerate(ALPHABET)}
_TO_BYTES = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def compile_bpe(
    ids: dict[str, int], merges: list[str], patterns: Sequence[str], **options: Any
) -> tokenizers.CompiledTokenizer:
    """Go through tokenizer.json's format, which loads faster than Python objects do."""
    steps: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    steps += [] if options.get("byte_fallback") else [_TO_BYTES]
    model = {"type": "BPE", "vocab": ids, "merges": merges, **options}
    split = {"type": "Sequence", "pretokenizers": steps} if steps else None
    spec = {"version": "1.0", "pre_tokenizer": split, "model": model}
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(spec)).compile()
    except ValueError:
        # Pruned vocabularies keep merges of tokens that are gone. Looking for them is slow.
        pairs = (merge.partition(" ")[::2] for merge in merges)
        model["merges"] = [f"{a} {b}" for a, b in pairs if a in ids and b in ids and a + b in ids]
        return tokenizers.Tokenizer.from_str(json.dumps(spec)).compile()


class ByteLevel:
    def __init__(self, ids: dict[str, int], merges: list[str], family: PreTokenizer) -> None:
        # Some vocabularies lack a few bytes. Each gets an id that is dropped after merging, so
        # that its neighbours do not merge across it.
        self._size = max(ids.values()) + 1
        missing = [character for character in ALPHABET if character not in ids]
        self._lacks_bytes = bool(missing)
        if missing:
            ids = ids | dict(zip(missing, itertools.count(self._size)))
        self._compiled = compile_bpe(ids, merges, family.patterns, ignore_merges=family.whole_words)

    def encode(self, text: str) -> list[int]:
        ids = self._compiled.encode(text, add_special_tokens=False).ids
        return [token for token in ids if token < self._size] if self._lacks_bytes else ids

    @staticmethod
    def piece_bytes(piece: str) -> bytes:
        return b"".join([_BYTES.get(character) or character.encode() for character in piece])
