"""Byte-level BPE, run by the `tokenizers` library."""

import itertools

from orlop.text.pretokenizers import PreTokenizer


def _alphabet() -> list[str]:
    """The character that spells each byte: itself if it is visible, else the next from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
    spare = itertools.count(0x100)
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


ALPHABET = _alphabet()
_BYTES = {character: bytes([byte]) for byte, character in enumerate(ALPHABET)}


class ByteLevel:
    def __init__(self, ids: dict[str, int], merges: list[str], family: PreTokenizer) -> None:
        import tokenizers
        from tokenizers.pre_tokenizers import Sequence, Split

        # Some vocabularies lack a few bytes. Each gets an id that is dropped after merging, so
        # that its neighbours do not merge across it.
        self._size = max(ids.values()) + 1
        missing = [character for character in ALPHABET if character not in ids]
        self._lacks_bytes = bool(missing)
        if missing:
            ids = ids | dict(zip(missing, itertools.count(self._size)))

        def compile_with(pairs: list[tuple[str, str]]) -> tokenizers.CompiledTokenizer:
            model = tokenizers.models.BPE(
                ids, pairs, byte_level=True, ignore_merges=family.whole_words
            )
            tokenizer = tokenizers.Tokenizer(model)
            splits = [Split(tokenizers.Regex(pattern)) for pattern in family.patterns]
            tokenizer.pre_tokenizer = Sequence(splits)
            return tokenizer.compile()

        pairs = [merge.partition(" ")[::2] for merge in merges]
        try:
            self._compiled = compile_with(pairs)
        except ValueError:
            # Pruned vocabularies keep merges of tokens that are gone. Looking for them is slow.
            known = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
            self._compiled = compile_with(known)

    def encode(self, text: str) -> list[int]:
        ids = self._compiled.encode(text, add_special_tokens=False).ids
        return [token for token in ids if token < self._size] if self._lacks_bytes else ids

    @staticmethod
    def piece_bytes(piece: str) -> bytes:
        return b"".join([_BYTES.get(character) or character.encode() for character in piece])
