"""What users script against. Each line of `interface.txt` must still hold, and more may be added.

To pin what a release adds: PYTHONPATH=tests:bench python tests/test_interface.py
"""

import dataclasses
import inspect
from pathlib import Path

import typer

import orlop
from orlop import cli, errors
from orlop.engine import Engine
from orlop.engine.reply import Completion
from orlop.options.sampling import SETTINGS
from orlop.planner import Plan
from orlop.server.app import HttpApp
from orlop.server.config import ServerConfig
from planner.samples import EXPERTS, rig_file, tiny

PINNED = Path(__file__).with_name("interface.txt")
METHODS = {
    Engine: "close tokenize detokenize logits generate chat stream stats",
    Plan: "to_dict",
    orlop.Tokenizer: "load encode decode",
}


def signature(name, function):
    """What a call must give is one line, so that a new parameter may only be optional."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    yield f"{name}({', '.join(needed)})"
    for place, p in enumerate(parameters, 1):
        if p.kind == p.VAR_KEYWORD:
            yield f"{name} takes more keywords"
        elif p.default is not p.empty:
            yield f"{name} takes {p.name}={p.default!r}"
        if p.kind == p.POSITIONAL_OR_KEYWORD:
            yield f"{name} has {p.name} in place {place}"


def python():
    yield from (f"orlop.{name}" for name in orlop.__all__)
    for function in (orlop.load, orlop.plan):
        yield from signature(f"orlop.{function.__name__}", function)
    for owner, names in METHODS.items():
        for name in names.split():
            yield from signature(f"{owner.__name__}.{name}", getattr(owner, name))
    yield from (f"Completion.{field.name}" for field in dataclasses.fields(Completion))
    yield from (f"sampling takes {name}={setting.default}" for name, setting in SETTINGS.items())
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        yield from (f"{name} is {base.__name__}" for base in kind.__mro__[1:-3])


def commands():
    group = typer.main.get_command(cli.app)
    for name, command in {"": group, **group.commands}.items():
        name = f"orlop {name}".strip()
        yield f"{name} needs {[p.name for p in command.params if p.required] or 'no option'}"
        for p in command.params:
            if p.param_type_name == "argument":
                yield f"{name} {p.metavar}"
                continue
            kind = {int: "INTEGER", float: "NUMBER"}.get(p.type_descriptor.annotation, "TEXT")
            value = "" if p.is_flag else f" {kind}{' ...' * p.multiple}"
            default = "" if p.is_flag or p.default is None else f" = {p.default!r}"
            yield from (f"{name} {flag}{value}{default}" for flag in (*p.opts, *p.secondary_opts))


def routes():
    for route in HttpApp(ServerConfig()).app()._app.routes:
        yield from (f"{method} {route.path}" for method in route.methods - {"HEAD"})


def keys(name, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{name}.{key}"
            yield from keys(f"{name}.{key}", inner)
    elif isinstance(value, list) and value:
        yield from keys(f"{name}[]", value[0])


def results():
    rig = rig_file(1 << 26)
    with orlop.load(tiny(EXPERTS), context=256, emulate=rig) as llm:
        yield from keys("plan", llm.plan.to_dict())
        yield from keys("timings", llm.generate("Hi", max_tokens=2).timings)
        yield from keys("stats", llm.stats())


def interface():
    return {*python(), *commands(), *routes(), *results()}


def test_nothing_was_removed_or_changed():
    assert not sorted(set(PINNED.read_text().splitlines()) - interface())


if __name__ == "__main__":
    lines = {*PINNED.read_text().splitlines(), *interface()}
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)))
