"""A model's template is a foreign program. tests/text/test_chat.py has the plainer faults."""

import pytest

from orlop.errors import TemplateError
from orlop.text import ChatTemplate, sandbox
from text.test_chat import HELLO, TOKENIZER

NESTED = (
    "{% set n = namespace(x=['a']) %}{% for _ in range(60) %}{% set n.x = [n.x, n.x] %}{% endfor %}"
)


def render(source):
    return ChatTemplate(source, TOKENIZER).render(HELLO)


@pytest.mark.parametrize(
    "source",
    [
        "{{ cycler.__init__.__globals__ | list }}",
        "{{ raise_exception.__globals__['__name__'] }}",
        "{{ strftime_now.__closure__[0] }}",
        "{{ messages.__class__.__base__ }}",
        "{{ messages[0]['__class__']['__base__'] }}",
        "{{ messages | attr('__class__') | attr('__base__') | attr('__name__') + '' }}",
        "{{ (messages | map(attribute='__class__.__base__') | list)[0].__name__ }}",
        "{{ '{0.__class__.__base__}'.format(messages) }}",
        "{{ ('{0.__class__.__base__}' | attr('format'))(messages) }}",
        "{{ namespace(a=1)._Namespace__attrs.a }}",
        "{{ (messages | select).gi_frame.f_globals }}",
        "{{ self._TemplateReference__context.environment }}",
        "{% include 'config.json' %}",
        "{% import 'os' as os %}",
        "{% extends 'config.json' %}",
    ],
)
def test_python_objects_and_files_are_out_of_reach(source):
    with pytest.raises(TemplateError, match=r"unsafe|no attribute|no loader"):
        render(source)


@pytest.mark.parametrize(
    "use", ["n.x", "n", "n.x ~ ''", "n.x | tojson", "'%s' % [n.x]", "'{}'.format(n.x)"]
)
def test_a_small_value_with_endless_text_is_refused(use):
    with pytest.raises(TemplateError, match="builds more"):
        render(NESTED + "{{ " + use + " }}")


@pytest.mark.parametrize(
    "source",
    [
        "{% set l = [1] %}{% for _ in l %}{% set _ = l.append(1) %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n-1) }}{{ f(n-1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for _ in [0, 0] recursive %}{{ loop([0, 0]) if loop.depth < 60 }}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) if a < 0 %}{% endfor %}{% endfor %}",
    ],
)
def test_every_kind_of_loop_is_stopped(monkeypatch, source):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.02)
    with pytest.raises(TemplateError, match="ran for over"):
        render(source)
