"""Runs the Jinja program that came with a model, within limits on time and size."""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from typing import Any, NoReturn

from jinja2 import Template, Undefined, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from orlop.cancellation import check_cancelled
from orlop.errors import TemplateError

MAX_SECONDS = 10.0
MAX_CHARACTERS = 1 << 25
MAX_INTEGER_BITS = 1 << 12

_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))
_PADDING_METHODS = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs"})
_STRUCTURAL_FILTERS = frozenset(
    {"attr", "count", "d", "default", "dictsort", "first", "items", "last", "length", "list", "map"}
    | {"reject", "rejectattr", "reverse", "select", "selectattr", "sort", "unique"}
)
"""These never turn their subject into text, and templates call them on all messages in loops."""
_HUGE_WIDTH = re.compile(r"[%:][-+ #<>^=.]*(?:\d{7}|\*|\{)")


def compile_template(source: str) -> Template:
    environment = _Environment()
    tree = _Instrument().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def render(template: Template, variables: Mapping[str, Any]) -> str:
    token = _deadline.set(time.monotonic() + MAX_SECONDS)
    try:
        return template.render(variables)
    finally:
        _deadline.reset(token)


def _check(size: int = 0) -> None:
    if size > MAX_CHARACTERS:
        raise TemplateError(
            f"the chat template builds more than {MAX_CHARACTERS:,} characters; "
            "shorten the messages, or use --raw"
        )
    if time.monotonic() > _deadline.get():
        raise TemplateError(f"the chat template ran for over {MAX_SECONDS:g} s; use --raw")


def _checked(value: Any) -> Any:
    _check(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


def _printable(value: Any) -> Any:
    """Refuse a value whose text is too long. A small list can hold another many times over."""
    if type(value) is not str:
        _check(_text_size(value, {}))
    return value


def _text_size(value: Any, known: dict[int, int]) -> int:
    """At least how many characters it prints as. Each container is visited once."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Namespace):
        value = value._Namespace__attrs
    if not isinstance(value, list | tuple | dict):
        return 1
    if id(value) not in known:
        known[id(value)] = 1
        items = [*value, *value.values()] if isinstance(value, dict) else value
        known[id(value)] += sum(1 + _text_size(item, known) for item in _paced(items))
    return known[id(value)]


def _paced(items: Iterable[Any]) -> Iterator[Any]:
    check_cancelled()
    deadline = _deadline.get()
    for item in items:
        if time.monotonic() > deadline:
            _check()
        yield item


def _concat(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        _check(size := size + len(piece))
        kept.append(piece)
    return "".join(kept)


def _check_growth(name: str, subject: Any, *arguments: Any) -> None:
    """Refuse beforehand the operations that can multiply a size in one step."""
    if name == "round" and arguments and abs(arguments[0]) > MAX_INTEGER_BITS:
        _check(MAX_CHARACTERS + 1)
    if not arguments or not isinstance(subject, Sized):
        return
    first, text = arguments[0], isinstance(subject, str) and subject
    if name in _PADDING_METHODS or name in ("batch", "slice"):
        _check(first * (len(subject) if name == "expandtabs" else 1))
    elif name == "join" and isinstance(first, Sized):
        _check(len(subject) * len(first))
    elif text and name == "replace" and arguments[1:]:
        _check(text.count(str(first)) * len(str(arguments[1])))
    elif text and name == "indent":
        _check((text.count("\n") + 1) * (first if isinstance(first, int) else len(first)))
    elif text and name == "format" and _HUGE_WIDTH.search(text):
        _check(MAX_CHARACTERS + 1)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    takes_context = hasattr(function, "jinja_pass_arg")

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        values = (*args[takes_context:], *kwargs.values())
        if name not in _STRUCTURAL_FILTERS:
            _printable(values)
        _check_growth(name, *values)
        return _checked(function(*args, **kwargs))

    return guarded


def _refuse(message: object) -> NoReturn:
    reason = " ".join(str(_printable(message)).split()).rstrip(".")
    raise TemplateError(f"the chat template refuses the messages: {reason}; change them to suit")


def _plain(value: Any) -> list[Any] | None:
    """What JSON shows for a missing variable, or for the lazy result of a filter."""
    return None if isinstance(value, Undefined) else list(value)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own, this keeps the order of keys and escapes no HTML, as in training."""
    indent = min(indent, 16) if isinstance(indent, int) else indent
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=_plain, **options)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and here does nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Instrument(NodeTransformer):
    """Adds checks to loops and to `~`, which the sandbox has no hook for."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through("_paced", node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_through("_printable", part) for part in node.nodes]
        return _through("_checked", node)


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(SandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_concat)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            finalize=_printable,
            extensions=[loopcontrols, _Generation],
        )
        del self.globals["lipsum"]
        self.globals["raise_exception"] = _refuse
        self.filters.update(tojson=_to_json, from_json=json.loads, fromjson=json.loads)
        self.filters = {name: _guarded(name, function) for name, function in self.filters.items()}
        self.filters.update(_paced=_paced, _checked=_checked, _printable=_printable)

    def getattr(self, subject: Any, name: str) -> Any:
        """Templates read these in loops over all pairs of messages, and neither can be unsafe."""
        if type(subject) is Namespace and not name.startswith("_"):
            if (value := getattr(subject, name, None)) is not None:
                return value
        elif type(subject) is dict and name in subject and not hasattr(dict, name):
            return subject[name]
        return super().getattr(subject, name)

    def is_safe_attribute(self, subject: Any, name: str, value: Any) -> bool:
        unbounded = isinstance(subject, str | int) and name in ("translate", "to_bytes")
        return not unbounded and super().is_safe_attribute(subject, name, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)
        if isinstance(subject := getattr(method, "__self__", None), str):
            _printable((args, kwargs))
            _check_growth(method.__name__, subject, *args)
        _checked(subject)
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * (right if operator == "**" else 1) + right.bit_length()
            _check(MAX_CHARACTERS + 1 if bits > MAX_INTEGER_BITS else 0)
        elif operator == "*":
            items, times = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(items, Sized) and isinstance(times, int):
                _check(len(items) * times)
        elif operator == "%":
            _check_growth("format", left, _printable(right))
        return _checked(super().call_binop(context, operator, left, right))
