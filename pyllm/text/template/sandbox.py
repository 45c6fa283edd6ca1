"""Jinja's sandbox keeps a template from Python's internals. This one also puts its operations on the meter."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

from jinja2 import pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace

from pyllm.text.meter import OBJECT_BYTES, current, exceeded
from pyllm.text.template.costs import check_call, check_operator

_INSTANT_FILTERS = ("count", "d", "default", "first", "last", "length")
_INSTANT_TESTS = ("boolean", "defined", "false", "integer", "iterable", "mapping", "none", "number", "string", "true")
# Their work grows with the items that they have seen, or with what those items are.
_PACED_FILTERS = ("max", "min", "reject", "rejectattr", "select", "selectattr", "sum", "unique")
_WHOLE_FILTERS = ("batch", "groupby", "join", "slice", "sort")


class Sandbox(ImmutableSandboxedEnvironment):
    """Whatever makes a value checks its cost first, and hands the result to the meter."""

    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        # The optimizer would run constant expressions while it compiles.
        super().__init__(optimized=False, **options)
        for name, function in (self.filters | dict(filters)).items():
            self.filters[name] = function if name in _INSTANT_FILTERS else _metered_filter(name, function)
        for name, test in self.tests.items():
            self.tests[name] = test if name in _INSTANT_TESTS else _metered_test(name, test)
        self.globals |= {"dict": _dict, "namespace": _Namespace}
        del self.globals["lipsum"]

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        meter, kept, length = current(), [], 0
        for piece in pieces:
            kept.append(piece)
            meter.expect_length(length := length + len(piece))
        return meter.hold("".join(kept))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = current()
        if operator == "+" and type(left) is list and type(right) is list:
            # Measuring each sum anew would slow down the templates that build a list item by item.
            shapes = meter.shape(left), meter.shape(right)
            meter.record(result := left + right, shapes[0][0] + shapes[1][0], max(shapes[0][1], shapes[1][1]))
            return result
        if operator == "-" and isinstance(right, Set) and not isinstance(left, Set):
            left = _Paced(left)
        check_operator(meter, operator, left, right)
        return meter.admit(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        meter = current()
        meter.tick()
        # Jinja's own, for functions that want the context. None here does.
        keywords.pop("_loop_vars", None)
        keywords.pop("_block_vars", None)
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
        if type(owner) is dict and name in ("get", "items", "keys", "values"):
            return function(*arguments, **keywords)
        if isinstance(owner, str | bytes) and name == "join" and len(arguments) == 1:
            arguments = (list(_Paced(arguments[0])),)
            check_call(meter, "join", arguments[0], (owner,), {})
        elif isinstance(owner, str | bytes | int | float):
            check_call(meter, str(name), owner, arguments, keywords)
        elif name == "fromkeys" or isinstance(owner, Set):
            arguments = (*map(_Paced, arguments[:1]), *arguments[1:])
            if len(arguments) > 1 and name != "fromkeys":
                raise exceeded("combines several sets at once, which templates may not")
        else:
            meter.length([*arguments, *keywords.values()])  # A macro can get them as one value.
        return meter.admit(super().call(context, function, *arguments, **keywords))

    def getitem(self, value: Any, key: Any) -> Any:
        current().tick()
        return super().getitem(value, key)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (format := super().wrap_str_format(value)) is None:
            return None

        def checked(*arguments: Any, **keywords: Any) -> str:
            named = arguments[0] if arguments and value.__name__ == "format_map" else keywords
            _Rehearsal(self).vformat(value.__self__, arguments, named)
            return format(*arguments, **keywords)

        return checked


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @pass_context
    def metered(context: Context, value: Any, /, *arguments: Any, **keywords: Any) -> Any:
        meter = current()
        if name in _WHOLE_FILTERS and isinstance(value, Iterator):
            value = list(_Paced(value))
        check_call(meter, name, value, arguments, keywords)
        if name in _PACED_FILTERS and value:
            value = _Paced(value)
        result = context.call(function, value, *arguments, **keywords)
        return meter.admit(_Paced(result) if isinstance(result, Iterator) else result)

    return metered


def _metered_test(name: str, test: Any) -> Callable[..., Any]:
    @pass_context
    def metered(context: Context, value: Any, /, *arguments: Any, **keywords: Any) -> Any:
        current().tick()
        if name in ("divisibleby", "even", "odd"):  # To a string, their `%` means formatting.
            check_operator(current(), "%", value, next(iter((*arguments, *keywords.values())), 2))
        return context.call(test, value, *arguments, **keywords)

    return metered


class _Paced(Iterator[Any]):
    """Measures items as they are taken. Unlike generators, a long chain of these can be freed without recursion."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items, self._length = iter(items), 0

    def __next__(self) -> Any:
        item, meter = next(self._items), current()
        meter.tick()
        self._length += meter.length(item)
        meter.expect_length(self._length)
        return item


def _dict(*arguments: Any, **keywords: Any) -> dict[Any, Any]:
    """Keys with equal hashes take quadratic time."""
    return dict(*(each if isinstance(each, Mapping) else _Paced(each) for each in arguments), **keywords)


class _Namespace(Namespace):
    """The one value that a template can change, so what it holds is measured whenever it is printed."""

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        self._attributes = current().hold(_dict(*arguments, **keywords))

    def __getattribute__(self, name: str) -> Any:
        if name in ("_attributes", "__class__"):
            return object.__getattribute__(self, name)
        try:
            return self._attributes[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        meter = current()
        if name not in self._attributes:
            meter.spend(OBJECT_BYTES)
        self._attributes[name] = meter.hold(value)

    def __repr__(self) -> str:
        meter = current()
        meter.length(dict(self._attributes))
        text = f"<Namespace {self._attributes!r}>"
        meter.spend(4 * len(text))  # A list can hold it many times, and was measured before it grew.
        return text


class _Rehearsal(SandboxedFormatter):
    """Formats a field at a time, since a field's width can come from the arguments."""

    _length = 0

    def format_field(self, value: Any, format_spec: str) -> str:
        meter = current()
        meter.tick()
        for digits in re.finditer(r"\d+", format_spec):
            meter.expect_length(int(digits[0]))
        text: str = super().format_field(value, format_spec)
        self._length += len(text)
        meter.expect_length(self._length)
        return text
