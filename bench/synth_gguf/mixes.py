"""Which matrices have which types in published files."""

from dataclasses import dataclass

from gguf import GGMLQuantizationType as Quant

from .blocks import Q2_0, block_size


@dataclass(frozen=True)
class Mix:
    """What differs from Q4_K_M. A row that a type's blocks do not divide keeps its usual type.

    `gate_up` and `down` are for the experts, or for the feed-forward blocks of a dense model.
    Layers take the types of `gate_up` in turn. `others` is for a layer's other matrices.
    """

    file_type: int
    gate_up: tuple[Quant, ...] = ()
    down: Quant | None = None
    others: Quant | None = None
    table: Quant | None = None

    def type_of(self, name: str, columns: int, layer: int, routed: bool) -> Quant | None:
        role = name.removesuffix("_exps") if name.endswith("_exps") or not routed else ""
        quant = self.others
        if name == "per_layer_token_embd":
            quant = self.table
        elif role == "ffn_down":
            quant = self.down
        elif role in ("ffn_gate", "ffn_up", "ffn_gate_up") and self.gate_up:
            quant = self.gate_up[layer % len(self.gate_up)]
        return quant if quant and columns % block_size(quant)[0] == 0 else None


def throughout(file_type: int, quant: Quant) -> Mix:
    return Mix(file_type, (quant,), quant, quant)


GRID_TYPES = (Quant.IQ2_XS, Quant.IQ1_M, Quant.IQ2_S, Quant.IQ2_XXS, Quant.IQ3_XXS, Quant.IQ3_S)

MIXES = {
    "Q4_K_M": Mix(15),
    "IQ2_XS": Mix(20, (Quant.IQ2_XS,), Q2_0, table=Quant.IQ4_NL),
    "IQ3_XXS": Mix(23, (Quant.IQ3_XXS,), Q2_0, table=Quant.IQ4_NL),
    "IQ2_M": Mix(29, GRID_TYPES, Q2_0, table=Quant.IQ4_NL),
    "NVFP4": Mix(39, (Quant.NVFP4,), Quant.NVFP4),
    "Q2_0": throughout(41, Q2_0),
    "Q1_0": throughout(40, Quant.Q1_0),
    "TQ2_0": throughout(37, Quant.TQ2_0),
    "TQ1_0": throughout(36, Quant.TQ1_0),
}
