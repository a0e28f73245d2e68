"""Small vocabularies, as GGUF metadata."""

from orlop.text import Tokenizer
from orlop.text.byte_level import ALPHABET
from orlop.text.special import BYTE, CONTROL, NORMAL, USER_DEFINED

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def make(tokens, controls=(), literals=(), **keys):
    """Ids are the bytes' values, then `tokens`, `controls` and `literals` from 256."""
    keys = {"model": "gpt2", "pre": "qwen2", "merges": [], **keys}
    first, kind = (ALPHABET, NORMAL) if keys["model"] == "gpt2" else (BYTE_TOKENS, BYTE)
    types = [kind] * 256 + [NORMAL] * len(tokens)
    types += [CONTROL] * len(controls) + [USER_DEFINED] * len(literals)
    keys = {"tokens": [*first, *tokens, *controls, *literals], "token_type": types, **keys}
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def pieces(tokenizer, text, **options):
    ids = tokenizer.encode(text, **options)
    return [tokenizer.token_bytes(id).decode(errors="replace") for id in ids]
