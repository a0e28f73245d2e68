"""The data sheets of GeForce desktop cards, from the GTX 16 to the RTX 50 series."""

import re
from typing import Any

ARCHS = {"16": 75, "20": 75, "30": 86, "40": 89, "50": 120}
# Multiprocessors, boost clock in GHz, and bandwidth in GB/s. A name that gives no size of memory
# is the commonest card of that name.
SHEETS = {
    "GTX 1630": (8, 1.785, 96),
    "GTX 1650": (14, 1.665, 128),
    "GTX 1650 GDDR6": (14, 1.59, 192),
    "GTX 1650 SUPER": (20, 1.725, 192),
    "GTX 1660": (22, 1.785, 192),
    "GTX 1660 SUPER": (22, 1.785, 336),
    "GTX 1660 Ti": (24, 1.77, 288),
    "RTX 2060": (30, 1.68, 336),
    "RTX 2060 12GB": (34, 1.65, 336),
    "RTX 2060 SUPER": (34, 1.65, 448),
    "RTX 2070": (36, 1.62, 448),
    "RTX 2070 SUPER": (40, 1.77, 448),
    "RTX 2080": (46, 1.71, 448),
    "RTX 2080 SUPER": (48, 1.815, 496),
    "RTX 2080 Ti": (68, 1.545, 616),
    "RTX 3050": (20, 1.78, 224),
    "RTX 3050 6GB": (18, 1.47, 168),
    "RTX 3060": (28, 1.78, 360),
    "RTX 3060 8GB": (28, 1.78, 240),
    "RTX 3060 Ti": (38, 1.665, 448),
    "RTX 3060 Ti GDDR6X": (38, 1.665, 608),
    "RTX 3070": (46, 1.725, 448),
    "RTX 3070 Ti": (48, 1.77, 608),
    "RTX 3080": (68, 1.71, 760),
    "RTX 3080 12GB": (70, 1.71, 912),
    "RTX 3080 Ti": (80, 1.665, 912),
    "RTX 3090": (82, 1.695, 936),
    "RTX 3090 Ti": (84, 1.86, 1008),
    "RTX 4060": (24, 2.46, 272),
    "RTX 4060 Ti": (34, 2.535, 288),
    "RTX 4070": (46, 2.475, 504),
    "RTX 4070 GDDR6": (46, 2.475, 480),
    "RTX 4070 SUPER": (56, 2.475, 504),
    "RTX 4070 Ti": (60, 2.61, 504),
    "RTX 4070 Ti SUPER": (66, 2.61, 672),
    "RTX 4080": (76, 2.505, 717),
    "RTX 4080 SUPER": (80, 2.55, 736),
    "RTX 4090": (128, 2.52, 1008),
    "RTX 4090 D": (114, 2.52, 1008),
    "RTX 5050": (20, 2.57, 320),
    "RTX 5060": (30, 2.5, 448),
    "RTX 5060 Ti": (36, 2.57, 448),
    "RTX 5070": (48, 2.51, 672),
    "RTX 5070 Ti": (70, 2.45, 896),
    "RTX 5080": (84, 2.62, 960),
    "RTX 5090": (170, 2.41, 1792),
    "RTX 5090 D": (170, 2.41, 1792),
}
_LAPTOPS = {"30504GB", "30606GB", "30808GB", "308016GB", "3080TI16GB", "40708GB", "408012GB"}
_LAPTOPS |= {"409016GB", "50708GB", "5070TI12GB", "509024GB"}
"""Only a laptop's card of that name has this memory, and it is much slower."""
# What 16 lanes give on the cards of PCIe 3 and 4, by architecture, and on all later ones.
LINKS_GBS = {75: 13, 80: 26, 86: 26, 89: 26}
PCIE_5_GBS = 50
_EIGHT_LANES = re.compile(r"\b(?:RTX)?(?:3050|4060|5050|5060)(?!\d)", re.IGNORECASE)
_NAME = re.compile(
    r"(?:NVIDIA)?(?:GEFORCE)?(?:RTX|GTX)?(\d{4}(?:TI)?(?:SUPER)?D?)(\d\d?GB)?(GDDR\dX?)?"
)
_BY_MODEL = {name[4:].replace(" ", "").upper(): name for name in SHEETS}


def data_sheet(name: str) -> dict[str, Any]:
    """The keys of a rig file's [[gpu]] that a card's name stands for. Empty for any other name."""
    if (found := _NAME.fullmatch(_squeezed(name))) is None:
        return {}
    model, *variants = found.groups("")
    if model + variants[0] in _LAPTOPS:
        return {}
    known = (_BY_MODEL[model + each] for each in (*variants, "") if model + each in _BY_MODEL)
    if (sheet := max(known, key=len, default=None)) is None:
        return {}
    multiprocessors, clock_ghz, bandwidth_gbs = SHEETS[sheet]
    return {
        "arch": ARCHS[model[:2]],
        "multiprocessors": multiprocessors,
        "clock_ghz": clock_ghz,
        "bandwidth_gbs": bandwidth_gbs,
        "tensor_cores": sheet.startswith("RTX"),
    }


def nearest_name(name: str) -> str | None:
    """The longest name of a card that is a part of `name`."""
    inside = (model for model in _BY_MODEL if model.removesuffix("B") in _squeezed(name))
    return _BY_MODEL.get(max(inside, key=len, default=""))


def _squeezed(name: str) -> str:
    letters = re.sub(r"\(R\)|\(TM\)|[\W_]", "", name.replace("™", "").upper())
    return letters.replace("SUPERTI", "TISUPER")


def fastest_link_gbs(name: str, arch: int | None) -> float:
    """What a card's own connector gives in the best of slots."""
    return LINKS_GBS.get(arch or 0, PCIE_5_GBS) / (2 if _EIGHT_LANES.search(name) else 1)
