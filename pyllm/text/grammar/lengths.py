"""Refuses Lark that stands for far more text than it holds.

llguidance writes out each terminal in full as it compiles, and all forced text at once as it runs, with no limit on
either. Sixty lines that each use the next twice would take all of the machine's memory.
"""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from pyllm.errors import GrammarError
from pyllm.text.grammar.budget import tick

LONGEST_TEXT = 2_000_000

_SIGNS = r"| (?P<times>\{\s*(?P<least>\d*+)[\s\d,]*+\}) | (?P<sign>[][(){}|&*+?])"
_LARK = re.compile(
    r"""
    (?P<text>"(?:\\.|[^"\\\n])*+"?i?) | (?:\#|//)[^\n]* | /(?P<regex>(?:\\.|[^/\\])++)/?[imslux]* | <[^<>\s]+>
    | %(?P<directive>\w+)\s* | ~\s*(?P<count>\d+)(?:\s*\.\.\s*\d+)?
    | (?P<name>[\w-]++)(?P<head>(?:::\w+)?(?:\[[^]\n]{0,200}\])?(?:\.-?\d+)?[ \t]*:(?!:))?
    """
    + _SIGNS,
    re.VERBOSE,
)
_REGEX = re.compile(
    r"""
    (?P<one>\\[xupPU]\{\w*\} | \\x\w\w | \\u\w{4} | \\U\w{8} | \\. | \[\^?\]?(?:\\.|\[:\w+:\]|[^]\\])*+\]?)
    | (?P<group>\((?:\?[\w-]*:|\?P?<\w+>)?) | (?P<lazy>(?<=[*+?}])\?)
    """
    + _SIGNS
    + r"| (?P<text>[^][\\(){}|&*+?]+(?![*?{]) | .)",
    re.VERBOSE | re.DOTALL,
)


class _Size(NamedTuple):
    shortest: int = 0
    """The length of its shortest text, which bounds what can be forced."""
    written: int = 0
    """That of its longest branch with terminals written out, and nothing repeated."""


@dataclass(eq=False)
class _Definition:
    name: str
    scope: dict[str, "_Definition"]
    steps: list["_Step"] = field(default_factory=list)
    size: _Size = field(default_factory=_Size)


_Step: TypeAlias = _Size | _Definition | int | str
"""A text, a use of a definition, the least number of repeats of what came last, or a bracket or a bar."""


def check_lengths(source: str) -> None:
    """Each definition is measured after those that it uses. Within a cycle, those still unmeasured count as empty."""
    seen: set[_Definition] = set()
    pending = [(definition, False) for definition in _definitions(source)]
    while pending:
        definition, is_ready = pending.pop()
        if is_ready:
            shortest, written = _measured(definition.steps)
            definition.size = _Size(shortest, written if definition.name.isupper() else 0)
        elif definition not in seen:
            seen.add(definition)
            pending.append((definition, True))
            pending += [(step, False) for step in definition.steps if isinstance(step, _Definition)]


def _definitions(source: str) -> list[_Definition]:
    """The source need not be valid: llguidance will say what is wrong with it."""
    found, outer = [current := _Definition("", {})], []

    def named(name: str, scope: dict[str, _Definition]) -> _Definition:
        return scope.setdefault(name, _Definition(name, scope))

    position = 0
    while piece := _LARK.search(source, position):
        tick()
        position = piece.end()
        if piece["head"]:
            found.append(current := named(piece["name"], current.scope))
        elif piece["name"]:
            current.steps.append(named(piece["name"], current.scope))
        elif piece["directive"] == "lark":
            current.steps.append(start := named("start", {}))
            outer.append(current)
            current = _Definition("", start.scope)
        elif piece["directive"] and source.startswith("{", position):
            try:
                position = json.JSONDecoder().raw_decode(source, position)[1]
            except (ValueError, RecursionError):
                break
        elif piece["sign"] == "}" and outer:
            current = outer.pop()
        elif piece["regex"]:
            current.steps.append(_regex_size(piece["regex"]))
        elif piece["count"]:
            current.steps.append(int(piece["count"][:20]))
        elif piece["text"]:
            current.steps.append(_Size(length := max(len(piece["text"]) - 2, 0), length))
        else:
            current.steps += {"[": ["("], "]": [")", 0]}.get(piece[0]) or _sign(piece)  # type: ignore[arg-type]
    return found


@functools.lru_cache(256)
def _regex_size(regex: str) -> _Size:
    def steps() -> Iterator[_Step]:
        for piece in _REGEX.finditer(regex):
            if piece["one"] or piece["text"]:
                yield _Size(length := len(piece["text"] or "."), length)
            else:
                yield from ["("] if piece["group"] else _sign(piece)

    return _measured(steps())


def _sign(piece: re.Match[str]) -> list[_Step]:
    if piece["times"]:
        return [int(piece["least"][:20] or 0)]
    return [0] if piece["sign"] in ("*", "?") else [piece["sign"]] if piece["sign"] in ("(", ")", "|") else []


def _measured(steps: Iterable[_Step]) -> _Size:
    groups: list[list[list[_Size]]] = [[[]]]  # Each open group's branches, and each branch's parts.
    for step in steps:
        tick()
        parts = groups[-1][-1]
        if isinstance(step, _Size | _Definition):
            parts.append(step if isinstance(step, _Size) else step.size)
        elif isinstance(step, int) and parts:
            parts[-1] = _checked(_Size(parts[-1].shortest * step, parts[-1].written))
        elif step == "|":
            groups[-1].append([])
        elif step == "(":
            groups.append([[]])
        elif step == ")" and groups[1:]:
            groups[-2][-1].append(_either(groups[-1]))
            groups.pop()
    return _either(groups[0])


def _either(branches: list[list[_Size]]) -> _Size:
    sizes = [_checked(_Size(*map(sum, zip(*parts, strict=True)))) for parts in branches]
    return _Size(min(size.shortest for size in sizes), max(size.written for size in sizes))


def _checked(size: _Size) -> _Size:
    if max(size) > LONGEST_TEXT:
        raise GrammarError(f"the constraint calls for a text longer than the limit of {LONGEST_TEXT:,} characters")
    return size
