"""BPE over characters, with bytes as the fallback: SentencePiece and Gemma 4."""

from collections.abc import Sequence

from orlop.text.byte_level import compile_bpe

SPACE = "\u2581"


def merges_by_score(ids: dict[str, int], scores: Sequence[float]) -> list[str]:
    """SentencePiece stores no merges: it joins the pair that makes the piece of highest score."""
    return [
        f"{piece[:at]} {piece[at:]}"
        for piece in sorted(ids, key=lambda piece: -scores[ids[piece]])
        for at in range(len(piece) - 1, 0, -1)
        if piece[:at] in ids and piece[at:] in ids and " " not in piece
    ]


class SentencePiece:
    def __init__(
        self, ids: dict[str, int], merges: list[str], unknown: str | None, split_lines: bool
    ) -> None:
        patterns = ["\n+"] * split_lines
        self._compiled = compile_bpe(ids, merges, patterns, byte_fallback=True, unk_token=unknown)

    def encode(self, text: str) -> list[int]:
        return self._compiled.encode(text.replace(" ", SPACE), add_special_tokens=False).ids

    @staticmethod
    def piece_bytes(piece: str) -> bytes:
        return piece.replace(SPACE, " ").encode()
