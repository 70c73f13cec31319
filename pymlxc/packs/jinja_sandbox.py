"""Run a model's Jinja template as transformers would, without trusting it.

This module imports jinja2, an optional dependency, so it is itself imported on first use.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from pymlxc.packs.template_budget import Budget

_TAKE_NO_PATTERN = (
    *("raise_exception", "strftime_now", "namespace", "get", "default", "join", "tojson"),
    *("selectattr", "rejectattr", "map", "trim", "strip", "lstrip", "rstrip"),
)
_budget: ContextVar[Budget] = ContextVar("budget")


def render(source: str, context: Mapping[str, Any]) -> str:
    """Render a template, stopping it when it has spent its `Budget`."""
    _budget.set(Budget(context))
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


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


@jinja2.pass_context  # so that it is not run once, when the template is compiled
def _paid(context: Context, value: Any) -> Any:
    budget = _budget.get()
    budget.build(budget.size(value))
    return value


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter that pays for its result."""
    place = int(hasattr(function, "jinja_pass_arg"))  # some are given their environment first

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        inputs = _listed(args, place) if name == "join" else args
        _budget.get().apply(name, inputs[place], [*inputs[place + 1 :], *kwargs.values()])
        return _paid_for(function(*inputs, **kwargs))

    return metered


def _listed(args: tuple[Any, ...], place: int) -> tuple[Any, ...]:
    """The arguments, with the items to be joined in a list, which can be measured."""
    return (*args[:place], list(args[place]), *args[place + 1 :])


def _paid_for(result: Any) -> Any:
    if isinstance(result, str | bytes | list | tuple):
        _budget.get().build(len(result))
    return result


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its values may hold each other, many times over


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "%", "*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        budget.step(10)  # a call takes about as long as ten turns of a loop
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if function is dict:
            budget.build(budget.size([args, kwargs]))
        elif isinstance(method, BuiltinMethodType) and method.__name__ == "join":
            args = _listed(args, 0)
            budget.apply("join", args[0], [method.__self__])
        elif isinstance(method, BuiltinMethodType):
            given = [value for name, value in kwargs.items() if not name.startswith("_")]
            budget.apply(method.__name__, method.__self__, [*args, *given])
        return _paid_for(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _budget.get().operate(operator, left, right)
        return super().call_binop(context, operator, left, right)


class _Metering(NodeTransformer):
    """Makes a template pay for its loops' turns, its collections and all that it writes."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("counted", node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("paid", child) for child in node.nodes]
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple):
            return node if getattr(node, "ctx", "load") != "load" else _through("paid", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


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
    filters = {**sandbox.filters, "tojson": _to_json}
    sandbox.filters.update({name: _metered(name, filters[name]) for name in filters})
    sandbox.filters.update(counted=_counted, paid=_paid)
    del sandbox.globals["lipsum"]
    sandbox.globals.update(
        namespace=_Namespace,
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return sandbox


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    sandbox = _environment()
    tree = _Metering().visit(sandbox.parse(source))
    tree.set_environment(sandbox)
    return sandbox.from_string(tree)
