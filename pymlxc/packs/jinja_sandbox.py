"""Run a model's Jinja template as transformers would, without trusting it.

This module imports jinja2, an optional dependency, so it is itself imported on first use.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_STEPS = 2_000_000
_MAX_PRODUCT_SIZE = 1 << 20
_TAKE_NO_PATTERN = (
    *("raise_exception", "strftime_now", "namespace", "get", "default", "join", "tojson"),
    *("selectattr", "rejectattr", "map", "trim", "strip", "lstrip", "rstrip"),
)
_steps_left: ContextVar[int] = ContextVar("steps_left")


def render(source: str, context: Mapping[str, Any]) -> str:
    """Render a template, stopping it after MAX_STEPS loop turns and calls."""
    _steps_left.set(MAX_STEPS)
    return _compile(source).render(context)


def tested_strings(source: str) -> tuple[set[str], set[str]]:
    """A template's strings that it may look for in a text, and those that it compares one to."""
    parts: set[str] = set()
    wholes: set[str] = set()

    def visit(node: nodes.Node, use: set[str] | None) -> None:
        if isinstance(node, nodes.Const) and isinstance(node.value, str) and use is not None:
            use.add(node.value)
        for child in node.iter_child_nodes():
            visit(child, use_of(child, node, use))

    def use_of(child: nodes.Node, node: nodes.Node, use: set[str] | None) -> set[str] | None:
        if isinstance(node, nodes.Output | nodes.Getitem) or _name_of(node) in _TAKE_NO_PATTERN:
            return None
        if isinstance(node, nodes.Compare):
            return parts if child is node.expr and node.ops[0].op in ("in", "notin") else wholes
        if isinstance(node, nodes.Assign):  # a variable may be looked for later
            return parts if isinstance(child, nodes.Const | nodes.List | nodes.Tuple) else None
        return (
            parts if isinstance(node, nodes.Call | nodes.Filter | nodes.Test | nodes.For) else use
        )

    try:
        visit(_environment().parse(source), None)
    except (jinja2.TemplateError, RecursionError):
        return set(), set()  # rendering reports it
    return parts - {""}, wholes


def _name_of(node: nodes.Node) -> str:
    called = node.node if isinstance(node, nodes.Call) else node
    return str(getattr(called, "attr", getattr(called, "name", "")))


def _spend_step(steps: int = 1) -> None:
    left = _steps_left.get() - steps
    if left < 0:
        raise SecurityError(f"it took more than {MAX_STEPS:,} steps")
    _steps_left.set(left)


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend_step()
        yield item


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Sized) else int(value).bit_length()


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A call takes about as long as ten turns of a loop.
        _spend_step(10)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        value, times = (right, left) if isinstance(right, Sized) else (left, right)
        repeats = operator == "**" or isinstance(value, Sized)
        if repeats and _size(value) * times > _MAX_PRODUCT_SIZE:
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for transformers; here it only renders."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it per instance)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> _Sandbox:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters.update(tojson=_to_json, counted=_counted)
    sandbox.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return sandbox


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    sandbox = _environment()
    tree = sandbox.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
    tree.set_environment(sandbox)
    return sandbox.from_string(tree)
