"""Tokens that are matched as whole strings, and those that end a reply."""

import itertools
import os.path
import re
from collections.abc import Iterable

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
"""The values of `tokenizer.ggml.token_type`."""

BRACKETS = "<[\uff5c"
"""Nearly every marker token holds one of these."""

# Gemma has these as user-defined tokens, and was trained on pages that use them.
_HTML = re.compile(
    r"</?(table|caption|thead|tbody|tfoot|t[rhd]|h[1-6]|blockquote|strong|em|[abius]|su[bp]|code"
    r"|html|body|img|span|bbox|ul|li|div|iframe|footer)>"
)

# A file names one end token, but chat models often stop with another.
_ENDINGS = (
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
    "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<turn|>",
    "<|tool_response>", "<eos>", "</s>", "<EOT>", "[EOT]", "[EOS]", "[e~[",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip


def mark_endings(ids: dict[str, int], types: list[int]) -> set[int]:
    """Return the tokens whose text says that they end a reply, and mark them as control tokens."""
    found = {text: ids[text] for text in _ENDINGS if text in ids}
    # In Gemma and Qwen, </s> is the HTML tag.
    is_tag = "</s>" in found and types[found["</s>"]] != CONTROL
    if "<|tool_response>" in found and "</s>" in found:
        types[found.pop("</s>")] = NORMAL
    for token in found.values():
        types[token] = CONTROL
    if is_tag:
        found.pop("</s>", None)
    # Where a reply is several messages, <|end|> only closes one of them.
    if "<|call|>" in found or "<|calls|>" in found:
        found.pop("<|end|>", None)
    return set(found.values())


def is_plain_text(piece: str) -> bool:
    """Whether a user-defined token is ordinary text, such as a run of spaces, and not a marker."""
    return len(piece) < 3 or set(BRACKETS).isdisjoint(piece) or bool(_HTML.fullmatch(piece))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern whose one group matches the longest of `texts`."""
    return re.compile(f"({_trie(sorted(set(texts) - {''})) or '(?!)'})")


def _trie(texts: list[str], depth: int = 0) -> str:
    """Share prefixes, or a text full of "<" would try thousands of tokens at each character."""
    if depth > 32:
        return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    branches = []
    for _, group in itertools.groupby(reversed(texts), key=lambda text: text[:1]):
        members = list(group)[::-1]
        shared = os.path.commonprefix(members)  # noqa: RUF071
        tails = [member[len(shared) :] for member in members]
        branches.append(re.escape(shared) + (f"(?:{_trie(tails, depth + 1)})" if tails[1:] else ""))
    return "|".join(branches)
