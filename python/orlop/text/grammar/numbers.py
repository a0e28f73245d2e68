"""The numbers that a schema allows: bounds and multiples."""

import json
import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from orlop.text.grammar.compiler import failure
from orlop.text.grammar.lark import either

MAX_BOUND = 10**400
_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
# A larger exponent could overflow a double.
_EXPONENT = "([eE][+-]?[0-2]?[0-9]{1,2})?"
INTEGER, NUMBER = f"-?{_WHOLE}", f"-?{_WHOLE}{_FRACTION}{_EXPONENT}"
_MAX_EXACT_DOUBLE = 1 << 53


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool = False

    def __neg__(self) -> "Bound":
        return Bound(-self.value, self.exclusive)


def exact(number: float) -> Fraction:
    """Return the number as the schema spelled it: 0.1 is a tenth."""
    return Fraction(number if isinstance(number, int) else repr(number))


@dataclass(frozen=True)
class Numbers:
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    """What each must be a multiple of. It is 1 for integers."""

    @property
    def empty(self) -> bool:
        if not self.low or not self.high:
            return False
        if self.step:
            first = math.ceil(self.low.value / self.step) * self.step
            return first not in self and first + self.step not in self
        return (self.low.value + self.high.value) / 2 not in self

    def __contains__(self, value: Fraction) -> bool:
        low, high = self.low, self.high
        if low and (value <= low.value if low.exclusive else value < low.value):
            return False
        if high and (value >= high.value if high.exclusive else value > high.value):
            return False
        return not self.step or value % self.step == 0

    @property
    def whole(self) -> bool:
        return self.step is not None and self.step.denominator == 1

    def without_step(self) -> "Numbers":
        return Numbers(self.low, self.high, Fraction(1) if self.whole else None)

    @property
    def regular(self) -> bool:
        """Whether `terminal` applies. Other multiples need `json_rule`."""
        return _multiples(self.step) is not None

    def terminal(self) -> str:
        if not self.low and not self.high:
            return f"/-?({_multiples(self.step)})/" if self.step else f"/{NUMBER}/"
        zero, below_zero = Bound(Fraction(0)), Bound(Fraction(0), True)
        positive = Numbers(max(self.low or zero, zero), self.high, self.step)
        negative = Numbers(
            max(-self.high, below_zero) if self.high else below_zero,
            -self.low if self.low else None,
            self.step,
        )
        sides = ("", positive), ('"-" ', negative)
        return either(f"{sign}({side._magnitudes()})" for sign, side in sides if not side.empty)

    def _magnitudes(self) -> str:
        assert self.low
        parts = [_multiples(self.step), _beyond(self.low, greater=True)]
        if self.high:
            parts.append(_beyond(self.high, greater=False))
        plain = " & ".join(f"/{part}/" for part in parts)
        # Scientific notation is allowed where the exponent alone shows that the number fits.
        powers = [] if self.step else [k for k in range(-30, 31) if self._holds_decade(k)]
        exponents = "|".join(f"-0?{-k}" if k < 0 else rf"\+?0?{k}" for k in powers)
        return f"{plain} | /[1-9]{_FRACTION}[eE]({exponents})/" if powers else plain

    def _holds_decade(self, power: int) -> bool:
        start = Fraction(10) ** power
        return start in self and (not self.high or 10 * start <= self.high.value)

    def json_rule(self) -> str:
        assert self.step
        schema: dict[str, object] = {
            "type": "integer" if self.whole else "number",
            "multipleOf": float(self.step),
            "x-guidance": {"whitespace_flexible": False},
        }
        for name, bound in ("minimum", self.low), ("maximum", self.high):
            if bound:
                schema[f"exclusive{name.title()}" if bound.exclusive else name] = float(bound.value)
        return f"%json {json.dumps(schema)}"

    @property
    def enforceable(self) -> bool:
        if self.regular:
            return True
        values = [
            self.step or Fraction(1),
            *(bound.value for bound in (self.low, self.high) if bound),
        ]
        small = all(abs(value) <= _MAX_EXACT_DOUBLE for value in values)
        return small and not failure(f"start: {self.json_rule()}")


def digits_of(value: Fraction) -> tuple[str, str]:
    """Return the digits before and after the point. A bound has few enough of the latter."""
    whole, rest = divmod(abs(value), 1)
    fraction = Decimal(rest.numerator) / rest.denominator
    return str(whole), f"{fraction:f}".partition(".")[2].rstrip("0")


def _multiples(step: Fraction | None) -> str | None:
    """Match the unsigned multiples of a step such as 5 or 0.25, which their last digits show."""
    if step is None or step == 1:
        return _WHOLE if step else _WHOLE + _FRACTION
    whole, fraction = digits_of(step)
    unit = int(whole + fraction)
    width = next((n for n in range(len(whole + fraction) + 3) if 10**n % unit == 0), None)
    if width is None or (fraction and width > len(fraction)):
        return None
    endings = range(0, 10**width, unit)
    if not fraction:
        padded = "|".join(f"{ending:0{width}}" for ending in endings)
        return f"{'|'.join(map(str, endings))}|[1-9][0-9]*({padded})"
    free = len(fraction) - width
    short = [f"[0-9]{{1,{free}}}"] if free else ["0"]
    full = [f"[0-9]{{{free}}}" + f"{ending:0{width}}".rstrip("0") for ending in endings[1:]]
    return rf"{_WHOLE}(\.({'|'.join(short + full)})0*)?"


def _beyond(bound: Bound, greater: bool) -> str:
    """Match the unsigned decimals on one side of a bound, by the first digit that differs."""
    whole, fraction = digits_of(bound.value)

    def differing(digit: str) -> str:
        low, high = (int(digit) + 1, 9) if greater else (0, int(digit) - 1)
        return f"[{low}-{high}]" if low <= high else ""

    wholes = [
        f"{whole[:at]}{other}[0-9]{{{len(whole) - at - 1}}}"
        for at, digit in enumerate(whole)
        if (other := differing(digit))
    ]
    fractions = [
        rf"\.{fraction[:at]}{other}[0-9]*"
        for at, digit in enumerate(fraction)
        if (other := differing(digit))
    ]
    if greater:
        wholes.append(f"[0-9]{{{len(whole) + 1},}}")
        fractions.append(rf"\.{fraction}0*[1-9][0-9]*")
    else:
        wholes += [f"[0-9]{{1,{len(whole) - 1}}}"] if whole[1:] else []
        fractions += [rf"\.{fraction[:at]}" if at else "" for at in range(len(fraction))]
    if not bound.exclusive:
        fractions.append(rf"\.{fraction}0*" if fraction else r"(\.0+)?")
    return "|".join([*(part + _FRACTION for part in wholes), *(whole + f for f in fractions)])
