"""BPE over characters, with bytes as the fallback: SentencePiece and Gemma 4.

The `tokenizers` library takes 3 s to compile Gemma's vocabulary and cannot merge by score, so the
merging is done here.
"""

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Mapping

SPACE = "\u2581"


class SentencePiece:
    """`ranks` maps `left + joint + right` to the order of that merge, lowest first."""

    def __init__(
        self,
        ids: dict[str, int],
        ranks: Mapping[str, float],
        *,
        joint: str,
        space_prefix: bool,
        split_lines: bool,
        unknown_id: int | None,
    ) -> None:
        self._ids = ids
        self._ranks = ranks
        self._joint = joint
        self._prefix = SPACE if space_prefix else ""
        self._split_lines = split_lines
        self._byte_ids = [
            ids.get(f"<0x{byte:02X}>", ids.get(chr(byte), unknown_id) if byte < 128 else unknown_id)
            for byte in range(256)
        ]
        # No merge crosses the start of a word, unless some token has a space after that character.
        joining = set(re.findall(f"([^\0]){SPACE}", "\0".join(ids))) | {SPACE, "\0"}
        cut = f"(?<![{re.escape(''.join(sorted(joining)))}])(?={SPACE})"
        self._words = re.compile(cut + (r"|(?<!\n)(?=\n)|(?<=\n)(?!\n)" if split_lines else ""))

    def encode(self, text: str, prefixed: bool = True) -> list[int]:
        words = self._words.split(self._prefix * prefixed + text.replace(" ", SPACE))
        encoded = {word: self._encode_word(word) for word in set(words)}
        return [token for word in words for token in encoded[word]]

    def _encode_word(self, word: str) -> list[int]:
        ids = self._ids
        if self._split_lines and word.startswith("\n") and word in ids:
            return [ids[word]]
        tokens = []
        for piece in self._merge(word):
            if piece in ids:
                tokens.append(ids[piece])
            else:
                fallback = map(self._byte_ids.__getitem__, piece.encode())
                tokens += [token for token in fallback if token is not None]
        return tokens

    def _merge(self, word: str) -> list[str]:
        """Merge the lowest-ranked, leftmost pair until none is left.

        A piece is stored at its first character's index, so its length leads to the next one.
        Pairs wait in one list per rank, which for a long word is much faster than one heap.
        """
        rank_of, joint, end = self._ranks.get, self._joint, len(word)
        pieces = list(word)
        before = list(range(-1, end))
        ranks = [*map(rank_of, map(joint.join, itertools.pairwise(word))), None]
        waiting: defaultdict[float, list[int]] = defaultdict(list)
        for start, rank in enumerate(ranks):
            if rank is not None:
                waiting[rank].append(start)
        levels = sorted(waiting)
        overtaking: list[tuple[float, int]] = []

        def queue(start: int, following: int) -> None:
            ranks[start] = rank = rank_of(f"{pieces[start]}{joint}{pieces[following]}")
            if rank is None:
                return
            if rank <= level:
                heapq.heappush(overtaking, (rank, start))
                return
            if rank not in waiting:
                heapq.heappush(levels, rank)
            waiting[rank].append(start)

        while levels:
            level = heapq.heappop(levels)
            for start in sorted(waiting.pop(level)):
                rank = level
                while True:
                    if ranks[start] == rank:
                        right = start + len(pieces[start])
                        following = right + len(pieces[right])
                        pieces[start] += pieces[right]
                        pieces[right] = ""
                        ranks[start] = ranks[right] = None
                        before[following] = start
                        if start:
                            queue(before[start], start)
                        if following < end:
                            queue(start, following)
                    if not overtaking:
                        break
                    rank, start = heapq.heappop(overtaking)
        return list(filter(None, pieces))

    @staticmethod
    def piece_bytes(piece: str) -> bytes:
        return piece.replace(SPACE, " ").encode()
