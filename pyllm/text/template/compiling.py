"""Bounds the work of compiling a template, and adds the meter to what Jinja would run without asking the sandbox."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jinja2 import nodes, pass_context
from jinja2.compiler import CodeGenerator
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from pyllm.text.meter import OBJECT_BYTES, current, exceeded, expect_bits
from pyllm.text.template.sandbox import Sandbox

T = TypeVar("T")

SECONDS = 10.0
SOURCE_LENGTH = 1 << 20
TOKENS = 120_000
NODES = 40_000
NAMES = 2_000
NAME_LENGTH = 256
BRANCHES = 4_000

_SCOPES = (nodes.If, nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)


class Limited(Extension):
    """Installs all of this file in an environment."""

    def __init__(self, environment: Any) -> None:
        super().__init__(environment)
        environment.code_generator_class = _Generator

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        _expect("characters", len(source), SOURCE_LENGTH)
        return source

    def filter_stream(self, stream: TokenStream) -> Iterable[Token]:
        for count, token in enumerate(stream):
            current().tick()
            _expect("tokens", count, TOKENS)
            if isinstance(value := token.value, int):  # type: ignore[unreachable,unused-ignore]
                expect_bits(value.bit_length())
            elif token.type == "name":
                _expect("characters in a name", len(token.value), NAME_LENGTH)
            yield token


def instrumented(tree: nodes.Template) -> nodes.Template:
    """The same program, on the meter. Jinja and Python both take time for each pair of a name and a branch."""
    found = list(tree.find_all(nodes.Node))
    _expect("parts", len(found), NODES)
    _expect("branches, loops and macros", sum(isinstance(node, _SCOPES) for node in found), BRANCHES)
    names = {node.name for node in found if isinstance(node, nodes.Name | nodes.Macro | nodes.Filter | nodes.Test)}
    names |= {node.key for node in found if isinstance(node, nodes.Keyword)}
    _expect("names", len(names), NAMES)
    environment = tree.environment
    assert environment is not None
    return _Instrumenter().visit(tree).set_environment(environment)  # type: ignore[no-any-return]


def _expect(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise exceeded(f"has more than the limit of {limit:,} {what}")


class _Generator(CodeGenerator):
    def visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> Any:
        current().tick()
        return super().visit(node, *arguments, **keywords)


HOOKS: dict[str, Callable[..., Any]] = {}
"""Filters for the instrumented program. They take the context, which keeps Jinja from running them as it compiles."""


def _hook(function: Callable[[Context, Any], Any]) -> Callable[[nodes.Expr], nodes.Expr]:
    """A function from an expression to one that passes its value through `function`."""
    HOOKS[function.__name__] = pass_context(function)
    return lambda node: nodes.Filter(node, function.__name__, [], [], None, None, lineno=node.lineno)


@_hook
def _ticked(context: Context, value: T) -> T:
    current().tick()
    return value


@_hook
def _held(context: Context, value: T) -> T:
    return current().hold(value)


@_hook
def _admitted(context: Context, value: T) -> T:
    return current().admit(value)


@_hook
def _selected(context: Context, verdict: T) -> T:
    """To know its length, a loop with a condition makes a list of the items that pass."""
    current().tick()
    if verdict:
        current().spend(OBJECT_BYTES // 4)
    return verdict


@_hook
def _spread(context: Context, items: Any) -> Any:
    meter = current()
    meter.tick()
    meter.spend(OBJECT_BYTES * len(items) if hasattr(items, "__len__") else 0)
    return items


@_hook
def _printed(context: Context, value: Any) -> str:
    meter = current()
    meter.spend(8)  # Its place in a buffer.
    return meter.hold(value if isinstance(value, str) else str(value))


@_hook
def _joined(context: Context, values: tuple[Any, ...]) -> str:
    texts = (value if isinstance(value, str) else str(value) for value in values)
    return Sandbox.concat(texts)


class _Instrumenter(NodeTransformer):
    def visit(self, node: nodes.Node, *arguments: Any, **keywords: Any) -> Any:
        current().tick()
        match self.generic_visit(node):
            case nodes.Output() as output:
                output.nodes = [_printed(child) for child in output.nodes]
            case nodes.For() as loop:
                loop.body.insert(0, nodes.ExprStmt(_ticked(nodes.Const(None, lineno=loop.lineno)), lineno=loop.lineno))
                loop.test = _selected(loop.test) if isinstance(loop.test, nodes.Expr) else None
            case nodes.EvalContextModifier(options=[option]) if option.value != nodes.Const(False):
                raise exceeded("turns on autoescape, which is for web pages")
            case nodes.Concat(nodes=parts):
                return _joined(nodes.Tuple(parts, "load", lineno=node.lineno))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") as literal:
                parts_are_fixed = all(
                    isinstance(part, nodes.Const | nodes.Pair) for part in literal.find_all(nodes.Node)
                )
                return _held(literal) if parts_are_fixed else _admitted(literal)
            case nodes.Getitem(arg=nodes.Slice()) as sliced:
                return _held(sliced)
            case nodes.Operand() as operand if "in" in operand.op or not isinstance(operand.expr, nodes.Const):
                operand.expr = _ticked(operand.expr)
            case nodes.Pair() as pair if not isinstance(pair.key, nodes.Const):
                pair.key = _ticked(pair.key)
            case nodes.Call() | nodes.Filter() | nodes.Test() as call:
                call.dyn_args = call.dyn_args and _spread(call.dyn_args)
                call.dyn_kwargs = call.dyn_kwargs and _spread(call.dyn_kwargs)
        return node
