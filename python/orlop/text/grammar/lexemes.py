"""Writes a context-free grammar as Lark, with exactly the same language.

A mask is quick when the grammar's regular parts are long terminals. But the lexer is greedy, so in
`[ \\n]* "\\n"` the first terminal would take the last line break too, and the sentence could never
end. Here each regular part starts as one terminal, and is split into its parts wherever the lexer
could run past a place at which the parser may need it to stop. Single characters are always safe.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from orlop.text.grammar.expressions import (
    Characters,
    Choice,
    Expression,
    Reference,
    Repeat,
)
from orlop.text.grammar.lark import EMPTY, Rules, either, escape, repeat

_MAX_STEPS = 1_000_000
"""The search for conflicts gives up after this much work, and every terminal is one character."""


def write_grammar(grammar: Mapping[str, Expression], rules: Rules) -> str:
    """Add the rules that `root` needs, and return its name."""
    lexemes = _Lexemes(grammar)
    names: dict[str, str] = defaultdict(rules.reserve)
    written: dict[tuple[Expression, bool], str] = {}
    waiting = ["root"]

    def write(expression: Expression, in_terminal: bool) -> str:
        if isinstance(expression, Reference):
            if expression.name not in names:
                waiting.append(expression.name)
            return names[expression.name]
        in_terminal = in_terminal or lexemes.is_whole(expression)
        if (key := (expression, in_terminal)) not in written:
            written[key] = (rules.terminal if in_terminal else rules.rule)(body(*key))
        return written[key]

    def body(expression: Expression, in_terminal: bool) -> str:
        parts = expression.parts
        if isinstance(expression, Characters):
            return f"/{_pattern(expression)}/"
        if isinstance(expression, Repeat):
            return repeat(write(parts[0], in_terminal), expression.low, expression.high)
        if isinstance(expression, Choice):
            return either(write(part, in_terminal) for part in parts)
        characters = [part for part in parts if isinstance(part, Characters)]
        if in_terminal and parts and len(characters) == len(parts):
            return f"/{''.join(map(_pattern, characters))}/"
        return " ".join(write(part, in_terminal) for part in parts) or EMPTY

    root = names["root"]
    while waiting:
        name = waiting.pop()
        rules.define(names[name], write(grammar[name], False))
    return root


def _pattern(characters: Characters) -> str:
    ranges = [
        escape(chr(low)) + (f"-{escape(chr(high))}" if low < high else "")
        for low, high in characters.ranges
    ]
    return ranges[0] if len(ranges) == 1 and "-" not in ranges[0] else f"[{''.join(ranges)}]"


class _TooMuchWork(Exception):
    pass


class _Lexemes:
    """Decides which expressions are terminals.

    It builds an automaton in which a rule may return to any of its callers, and which so accepts
    more than the grammar. If no text leads to a conflict there, none does in the grammar.
    """

    def __init__(self, grammar: Mapping[str, Expression]) -> None:
        self._grammar = grammar
        self._split: set[Expression] = set()
        self._whole: dict[Expression, bool] = {}
        self._steps = 0
        try:
            while not self.is_whole(grammar["root"]) and (conflicts := self._conflicts()):
                self._split |= conflicts
                self._whole.clear()
        except _TooMuchWork:
            self._steps = _MAX_STEPS + 1

    def is_whole(self, expression: Expression) -> bool:
        if isinstance(expression, Characters) or self._steps > _MAX_STEPS:
            return isinstance(expression, Characters)
        if expression not in self._whole:
            whole = expression.regular and expression not in self._split
            self._whole[expression] = whole and all(map(self.is_whole, expression.parts))
        return self._whole[expression]

    def _conflicts(self) -> set[Expression]:
        """Return the terminals that can go on with a byte that could also start the next one."""
        self._build()
        conflicts: set[Expression] = set()
        waiting = [frozenset([self._entry])]
        seen = set(waiting)
        while waiting:
            reached = self._closure(waiting.pop(), within_terminal=True)
            outside = (state for state in reached if self._owners[state] is None)
            fresh = self._closure(outside, within_terminal=False)
            starts = 0
            for state in fresh:
                for first_bytes, _ in self._reads[state]:
                    starts |= first_bytes
            for state in reached:
                owner = self._owners[state]
                if owner and any(first_bytes & starts for first_bytes, _ in self._reads[state]):
                    conflicts.add(owner)
            successors = self._successors(reached | fresh) - seen
            seen |= successors
            waiting += successors
        return conflicts

    def _successors(self, states: set[int]) -> set[frozenset[int]]:
        targets: dict[int, set[int]] = defaultdict(set)
        for state in states:
            self._spend(len(self._reads[state]))
            for first_bytes, target in self._reads[state]:
                targets[first_bytes].add(target)
        # Bytes that no edge tells apart lead to the same states.
        classes = [(1 << 256) - 1]
        for edge in targets:
            self._spend(len(classes))
            classes = [part for whole in classes for part in (whole & edge, whole & ~edge) if part]
        found = (
            frozenset().union(*(targets[edge] for edge in targets if edge & alike))
            for alike in classes
        )
        return set(filter(None, found))

    def _closure(self, states: Iterable[int], within_terminal: bool) -> set[int]:
        found = set(states)
        waiting = list(found)
        while waiting:
            state = waiting.pop()
            self._spend(1 + len(self._skips[state]))
            if not (within_terminal and self._owners[state] is None):
                waiting += self._skips[state] - found
                found |= self._skips[state]
        return found

    def _build(self) -> None:
        # For each state: the terminal that it is inside, and its edges with and without a byte.
        self._owners: list[Expression | None] = []
        self._reads: list[list[tuple[int, int]]] = []
        self._skips: list[set[int]] = []
        self._ends: dict[str, tuple[int, int]] = {}
        self._unbuilt: list[str] = []
        self._entry, _ = self._ends_of("root")
        while self._unbuilt:
            name = self._unbuilt.pop()
            self._connect(self._grammar[name], *self._ends[name], None)

    def _ends_of(self, rule: str) -> tuple[int, int]:
        if rule not in self._ends:
            self._ends[rule] = self._state(None), self._state(None)
            self._unbuilt.append(rule)
        return self._ends[rule]

    def _connect(self, item: Expression, start: int, end: int, owner: Expression | None) -> None:
        self._spend(1)
        if owner is None and self.is_whole(item):
            owner = item
        if isinstance(item, Characters):
            self._reads[start].append((_first_bytes(item), end))
        elif isinstance(item, Reference):
            entry, exit = self._ends_of(item.name)
            self._skips[start].add(entry)
            self._skips[exit].add(end)
        elif isinstance(item, Choice):
            for part in item.parts:
                self._connect(part, start, end, owner)
        elif isinstance(item, Repeat):
            before, after = self._state(owner), self._state(owner)
            self._connect(item.parts[0], before, after, owner)
            self._skips[start] |= {before} if item.low else {before, end}
            self._skips[after] |= {end} if item.high == 1 else {before, end}
        elif item.parts:
            states = [start, *(self._state(owner) for _ in item.parts[1:]), end]
            for part, before, after in zip(item.parts, states, states[1:], strict=False):
                self._connect(part, before, after, owner)
        else:
            self._skips[start].add(end)

    def _state(self, owner: Expression | None) -> int:
        self._owners.append(owner)
        self._reads.append([])
        self._skips.append(set())
        return len(self._owners) - 1

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise _TooMuchWork


def _first_bytes(characters: Characters) -> int:
    """Return a bit for each byte that a character can start with. The lexer decides on that one."""
    bits = 0
    for low, high in characters.ranges:
        bits |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return bits
