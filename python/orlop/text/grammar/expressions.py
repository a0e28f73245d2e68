"""The right-hand sides of a context-free grammar's rules. Expressions may share parts."""

_UNICODE = ((0, 0xD7FF), (0xE000, 0x10FFFF))


class Expression:
    def __init__(self, parts: list["Expression"]) -> None:
        self.parts = parts
        self.regular: bool = all(part.regular for part in parts)
        """Whether it refers to no rule."""
        self.height: int = 1 + max((part.height for part in parts), default=0)
        self.size: int = 1 + sum(part.size for part in parts)


class Characters(Expression):
    """One character whose code is in one of `ranges`, both ends included."""

    def __init__(self, ranges: list[tuple[int, int]], negated: bool = False) -> None:
        super().__init__([])
        if negated:
            gaps, start = [], 0
            for low, high in sorted(ranges):
                gaps.append((start, low - 1))
                start = max(start, high + 1)
            ranges = [*gaps, (start, _UNICODE[-1][-1])]
        clipped = ((max(low, a), min(high, b)) for low, high in ranges for a, b in _UNICODE)
        self.ranges = [(low, high) for low, high in clipped if low <= high]


class Reference(Expression):
    def __init__(self, name: str) -> None:
        super().__init__([])
        self.name, self.regular = name, False


class Sequence(Expression):
    pass


class Choice(Expression):
    pass


class Repeat(Expression):
    def __init__(self, part: Expression, low: int, high: int | None) -> None:
        super().__init__([part])
        self.low, self.high = low, high


NOTHING = Sequence([])


def sequence(parts: list[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else Sequence(parts)


def choice(parts: list[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else Choice(parts)


def repeated(part: Expression, low: int, high: int | None) -> Expression:
    """`(a+ | b)*` becomes `(a | b)*`, which a parser can read in only one way."""
    if high is None and low <= 1:
        options = part.parts if isinstance(part, Choice) else [part]
        loops = [o for o in options if isinstance(o, Repeat) and o.low <= 1 and o.high is None]
        if loops:
            low = min(low, *(loop.low for loop in loops))
            part = choice([o.parts[0] if o in loops else o for o in options])
    return NOTHING if high == 0 else Repeat(part, low, high)
