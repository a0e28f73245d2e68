"""Names and lays out a model's tensors as GGUF expects them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orlop.errors import FileError, UnsupportedError
from orlop.files.importer.config import Config
from orlop.files.importer.safetensors import Stored, stored_tensors


@dataclass(frozen=True)
class Output:
    """A GGUF tensor, whose bytes are read only as `chunks` is consumed."""

    name: str
    type: str
    shape: tuple[int, ...]
    chunks: Iterable[bytes]


def _widen(chunk: bytes, kind: str) -> bytes:
    if kind == "BF16":
        return bytes(np.frombuffer(chunk, "<u2").astype("<u4") << 16)
    return np.frombuffer(chunk, "<f2").astype("<f4").tobytes()


def _output(name: str, shape: tuple[int, ...], parts: list[Stored], heads: int = 0) -> Output:
    """Join `parts`. With `heads`, interleave the two halves of each head, for GGUF's rope."""
    kinds = {part.type for part in parts}
    wide = len(shape) == 1 or "ffn_gate_inp" in name or len(kinds) > 1
    kind = "F32" if wide else parts[0].type

    def chunks() -> Iterator[bytes]:
        for part in parts:
            pieces: Iterable[bytes] = part.chunks()
            if heads:
                rows = np.frombuffer(b"".join(pieces), np.uint8)
                pieces = [
                    rows.reshape(heads, 2, shape[0] // heads // 2, -1).swapaxes(1, 2).tobytes()
                ]
            for piece in pieces:
                yield piece if part.type == kind else _widen(piece, part.type)

    return Output(name, kind, shape, chunks())


class TensorMap:
    """Takes each stored tensor exactly once, with the shape that the config implies."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder = folder
        self._config = config
        self._left = stored_tensors(folder)

    def outputs(self) -> Iterator[Output]:
        config = self._config
        table = (config.vocabulary, config.width)
        if (factors := config.rope_factors) is not None:
            yield Output("rope_freqs.weight", "F32", factors.shape, [factors.tobytes()])
        yield from self._module("token_embd", "model.embed_tokens", table)
        for layer in range(config.layers):
            yield from self._layer(f"blk.{layer}", f"model.layers.{layer}")
        yield from self._module("output_norm", "model.norm", (config.width,))
        if not config.tied or "lm_head.weight" in self._left:
            yield from self._module("output", "lm_head", table)
        for name in self._left:
            if not name.endswith("rotary_emb.inv_freq"):
                raise UnsupportedError(
                    f"{self._folder} has the tensor {name!r}, which {config.architecture} has no "
                    "place for; use a GGUF release of the model"
                )

    def _take(self, name: str, shape: tuple[int, ...]) -> Stored:
        stored = self._left.pop(name, None)
        if stored is None or stored.shape != shape:
            raise FileError(
                f"{self._folder} has no tensor {name!r} of the shape {shape} that config.json "
                "implies; download the model again"
            )
        return stored

    def _module(
        self, name: str, source: str, shape: tuple[int, ...], heads: int = 0
    ) -> Iterator[Output]:
        yield _output(f"{name}.weight", shape, [self._take(f"{source}.weight", shape)], heads)
        if f"{source}.bias" in self._left:
            bias = self._take(f"{source}.bias", shape[:1])
            yield _output(f"{name}.bias", shape[:1], [bias], heads)

    def _layer(self, block: str, source: str) -> Iterator[Output]:
        config = self._config
        width, inner, head = config.width, config.ffn_width, config.head_size
        queries, keys = config.heads * head, config.kv_heads * head
        modules: dict[str, tuple[str, tuple[int, ...]]] = {
            "attn_norm": ("input_layernorm", (width,)),
            "attn_q": ("self_attn.q_proj", (queries, width)),
            "attn_k": ("self_attn.k_proj", (keys, width)),
            "attn_v": ("self_attn.v_proj", (keys, width)),
            "attn_output": ("self_attn.o_proj", (width, queries)),
            "ffn_norm": ("post_attention_layernorm", (width,)),
        }
        if config.architecture.startswith("qwen3"):
            modules["attn_q_norm"] = ("self_attn.q_norm", (head,))
            modules["attn_k_norm"] = ("self_attn.k_norm", (head,))
        if config.experts:
            router = "mlp.gate" if config.qwen else "block_sparse_moe.router.layer"
            modules["ffn_gate_inp"] = (router, (config.experts, width))
        else:
            modules["ffn_gate"] = ("mlp.gate_proj", (inner, width))
            modules["ffn_up"] = ("mlp.up_proj", (inner, width))
            modules["ffn_down"] = ("mlp.down_proj", (width, inner))
        rotated = {} if config.qwen else {"attn_q": config.heads, "attn_k": config.kv_heads}
        for name, (module, shape) in modules.items():
            heads = rotated.get(name, 0)
            yield from self._module(f"{block}.{name}", f"{source}.{module}", shape, heads)
        if config.experts:
            yield from self._experts(block, source)

    def _experts(self, block: str, source: str) -> Iterator[Output]:
        config = self._config
        count, inner, width = config.experts, config.expert_width, config.width
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        stem = f"{source}.mlp.experts" if config.qwen else f"{source}.block_sparse_moe"
        if f"{stem}.0.up_proj.weight" in self._left:
            parts = {
                role: [self._take(f"{stem}.{i}.{role}_proj.weight", shape) for i in range(count)]
                for role, shape in shapes.items()
            }
        else:
            granite = ("input_linear.weight", "output_linear.weight")
            first, second = ("gate_up_proj", "down_proj") if config.qwen else granite
            fused = self._take(f"{stem}.{first}", (count, 2 * inner, width))
            halves = [fused.rows(half * inner, inner) for half in range(2 * count)]
            down = self._take(f"{stem}.{second}", (count, width, inner))
            parts = {"gate": halves[::2], "up": halves[1::2], "down": [down]}
        for role, shape in shapes.items():
            yield _output(f"{block}.ffn_{role}_exps.weight", (count, *shape), parts[role])
