"""Translates tokenizer.json, or SentencePiece's tokenizer.model, to GGUF metadata."""

import logging
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from orlop.errors import UnsupportedError
from orlop.files.importer.sources import read_json, reading
from orlop.text_files import decode

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_END = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT4 = _START + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _END
_QWEN35 = _START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _END
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _END
)
_NAMES: dict[tuple[str, ...], str] = {
    (_GPT2,): "gpt-2",
    (r"\p{N}", _GPT2): "smollm",
    (_GPT4,): "llama-bpe",
    (_GPT4.replace("{1,3}", ""),): "qwen2",
    (_QWEN35,): "qwen35",
    (_TEKKEN,): "tekken",
}
# Some repositories forget to mark these as special.
_CONTROL_SHAPE = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")
_SPECIAL_FILES = (
    *("config.json", "tokenizer.json", "tokenizer_config.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)

# Without a handler, Python prints the package's remarks on tokens that orlop has no use for.
logging.getLogger("gguf.vocab").addHandler(logging.NullHandler())


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Add `size` tokens, their merges or scores, the special ids and the chat template."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise UnsupportedError(f"{folder} has no tokenizer.json; use a GGUF release of the model")
    settings_path = folder / "tokenizer_config.json"
    settings = read_json(settings_path) if settings_path.exists() else {}
    with reading(path):
        spec = read_json(path)
        model = spec["model"]
        if model.get("type", "BPE") != "BPE":
            raise _unknown(path, f"the model {model['type']}")
        tokens, types = _tokens(spec, settings, size)
        scored = bool(model.get("byte_fallback")) and "\u2581" in model["vocab"]
        writer.add_tokenizer_model("llama" if scored else "gpt2")
        writer.add_tokenizer_pre("default" if scored else _pre_tokenizer(path, spec))
        if scored:
            writer.add_token_scores(_scores(folder, model, tokens, types))
        writer.add_token_list(tokens)
        writer.add_token_types(types)
    with reading(settings_path):
        if scored and settings.get("add_prefix_space") is not None:
            writer.add_add_space_prefix(bool(settings["add_prefix_space"]))
        special = _special(folder, size, merges=not scored)
        # Left unsaid, it would take the default of the pre-tokenizer's best-known family.
        if not scored and "SpecialToken" not in repr(spec.get("post_processor")):
            special.add_special_token.setdefault("bos", False)
        special.add_to_gguf(writer, quiet=True)


def _special(folder: Path, size: int, *, merges: bool) -> gguf.SpecialVocab:
    """The gguf package opens the files itself, and only as plain UTF-8, so it gets clean copies."""
    with tempfile.TemporaryDirectory(prefix="orlop-") as clean:
        for path in (path for pattern in _SPECIAL_FILES for path in folder.glob(pattern)):
            copy = Path(clean, path.relative_to(folder))
            copy.parent.mkdir(exist_ok=True)
            with reading(path):
                text = decode(path.read_bytes())
            copy.write_text(text, encoding="utf-8")
        return gguf.SpecialVocab(clean, load_merges=merges, n_vocab=size)


def _unknown(path: Path, what: str) -> UnsupportedError:
    return UnsupportedError(f"{path} uses {what}, which cannot be imported; use a GGUF release")


def _tokens(
    spec: dict[str, Any], settings: dict[str, Any], size: int
) -> tuple[list[str], list[int]]:
    entries = {id: (text, TokenType.NORMAL) for text, id in spec["model"]["vocab"].items()}
    added = {int(id): token for id, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in spec.get("added_tokens", ())}
    for id, token in added.items():
        text = token["content"]
        if token.get("special") or _CONTROL_SHAPE.fullmatch(text):
            entries[id] = text, TokenType.CONTROL
        else:
            entries[id] = text.replace("\u2581", " "), TokenType.USER_DEFINED
    # A token past the embedding table cannot be used, and a row past the tokens is never meant.
    rows = [entries.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)]
    return [text for text, _ in rows], [int(kind) for _, kind in rows]


def _steps(component: dict[str, Any] | None, key: str) -> Iterator[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        for step in component[key]:
            yield from _steps(step, key)
    elif component:
        yield component


def _pre_tokenizer(path: Path, spec: dict[str, Any]) -> str:
    """Return the GGUF name of exactly this sequence of splits."""
    for step in _steps(spec.get("normalizer"), "normalizers"):
        if step["type"] != "NFC":
            raise _unknown(path, f"the normalizer {step['type']}")
    patterns, byte_level = [], False
    for step in _steps(spec.get("pre_tokenizer"), "pretokenizers"):
        kind = step["type"]
        keeps_matches = (step.get("behavior"), step.get("invert", False))
        if kind == "ByteLevel" and not step.get("add_prefix_space"):
            byte_level = True
            patterns += [_GPT2] if step.get("use_regex", True) else []
        elif kind == "Digits" and step.get("individual_digits"):
            patterns.append(r"\p{N}")
        elif kind == "Split" and keeps_matches in (("Isolated", False), ("Removed", True)):
            patterns.append(step["pattern"].get("Regex", ""))
        else:
            raise _unknown(path, f"a {kind} pre-tokenizer")
    name = _NAMES.get(tuple(patterns))
    if name is None or not byte_level:
        raise _unknown(path, f"the pre-tokenizer {patterns}")
    return "dbrx" if name == "llama-bpe" and not spec["model"].get("ignore_merges") else name


def _scores(
    folder: Path, model: dict[str, Any], tokens: list[str], types: list[int]
) -> list[float]:
    """Return SentencePiece scores, and mark the byte tokens in `types`."""
    for id, text in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", text):
            types[id] = TokenType.BYTE
    path = folder / "tokenizer.model"
    scores: dict[str, float] = {}
    if path.exists():
        with reading(path):
            for number, content in _fields(path.read_bytes()):
                if number == 1:
                    piece = dict(_fields(content))
                    scores[piece[1].decode()] = struct.unpack("<f", piece.get(2, bytes(4)))[0]
    else:
        # The merges were listed in the order of their results' scores.
        for rank, merge in enumerate(model["merges"]):
            scores.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), -rank)
    return [float(scores.get(text, -1e9)) for text in tokens]


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and content of each protobuf field that is not a plain integer."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            position += 1
            value |= (message[position - 1] & 0x7F) << shift
            if message[position - 1] < 0x80:
                break
        return value

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            varint()
            continue
        size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        position += size
        yield number, message[position - size : position]
