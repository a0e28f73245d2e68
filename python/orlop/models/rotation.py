"""Matrices that are stored in a rotated basis, as those of the ternary Bonsai models are.

Such a matrix is `W S H`, where `S` flips signs and `H` is a Hadamard matrix along the diagonal.
Each is its own inverse, so the product needs `H S x` in place of `x`. The file lists these matrices
under `prism.hadamard`, and nothing else would show that their results are wrong.
"""

from functools import cached_property
from typing import Any

from ..errors import UnsupportedError
from ..files import ModelFile

PREFIX = "prism.hadamard."
EMBEDDING = "token_embd.weight"
SIZES = [2**power for power in range(5, 14)]
KNOWN_VALUES: dict[str, list[object]] = {
    "version": [1, 2],
    "transform": ["normalized-sylvester-walsh-hadamard"],
    "axis": ["input-last-dimension"],
    "sign_mode": ["identity", "explicit"],
    "block_size": [*SIZES],
}


class Rotation:
    """For most files it has no matrices."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        self.matrices: set[str] = set()
        self.tables: set[str] = set()
        """Those whose rows are looked up, and then rotated back."""
        if any(key.startswith(PREFIX) for key in file.metadata):
            for key, known in KNOWN_VALUES.items():
                if self._get(key) not in known:
                    raise self.unsupported(f"{PREFIX}{key} = {self._get(key)!r:.40}")
            self.matrices = set(self._list("weight_names", str))
            self.tables = set(self._list("inverse_weight_names", str))
            if self._get("tied_output"):
                self.matrices.add(EMBEDDING)
            if others := (self.tables - {EMBEDDING}) | (self.matrices - set(file.tensors)):
                raise self.unsupported(f"{min(others)!r:.80}")
        self.size: int = int(self._get("block_size") or 0)
        self.groups_heads = bool(self._get("gdn_v_grouped"))
        """Whether `ssm_out` was rotated with the value heads of each key head together."""

    def _get(self, key: str) -> Any:
        return self._file.metadata.get(PREFIX + key)

    @cached_property
    def _sign_lists(self) -> tuple[list[int], list[int]]:
        return self._list("sign_widths", int), self._list("sign_values", int)

    def _list(self, key: str, kind: type) -> list[Any]:
        values = self._get(key) or []
        if not isinstance(values, list) or not all(isinstance(each, kind) for each in values):
            raise self._file.damaged(f"{PREFIX}{key} is not a list of the right kind")
        return values

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._file.paths[0]} has a Hadamard rotation that orlop cannot apply, for {what}; "
            "use another quantisation of this model"
        )

    def signs(self, width: int) -> list[int] | None:
        """Those of all inputs of this width, or None if the file flips none."""
        if width % self.size:
            raise self._file.damaged(
                f"its rotation of {self.size} does not divide a width of {width}"
            )
        if self._get("sign_mode") == "identity":
            return None
        widths, values = self._sign_lists
        start = sum(widths[: widths.index(width)]) if width in widths else len(values)
        signs = values[start : start + width]
        if sum(widths) != len(values) or len(signs) != width or not set(signs) <= {-1, 1}:
            raise self._file.damaged(f"its rotation lacks the signs for a width of {width}")
        return signs
