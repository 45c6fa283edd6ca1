"""JSON numbers within bounds. They have a limited number of digits, and stay in bounds when read as floats."""

import json
import math
import sys
from fractions import Fraction

from pyllm.errors import GrammarError
from pyllm.text.grammar.expressions import NOTHING, Expression, Terminal, Verbatim, literal
from pyllm.text.grammar.shapes import Shape, type_of

_LARGEST = 2**63 - 1
_LARGEST_EXACT = 2**53
_DECIMALS = 17
_MOST_LISTED = 1000
_LARGEST_DIVISOR = 10_000  # The lexer has a state for each remainder.
_ANY_NUMBER = rf"/-?(?:0|[1-9][0-9]{{0,18}})(?:\.[0-9]{{1,{_DECIMALS}}})?(?:[eE][+-]?[0-9]{{1,2}})?/"
_ANY_FRACTION = r"(?:\.[0-9]+)?"


def number(shape: Shape) -> Expression:
    """The numbers of a shape whose types include some."""
    whole = "fraction" not in shape.types
    if shape.values is not None:
        listed = [value for value in shape.values if type_of(value) in shape.types & {"integer", "fraction"}]
        return _listed([int(value) if whole else value for value in listed if _allows(shape, value)])
    step = _step(shape, whole)
    if not (whole or step or shape.lower or shape.upper):
        return Terminal(_ANY_NUMBER)
    low, high = _range(shape, whole or (step is not None and step.denominator == 1))
    if step is None:
        places = 0 if whole else _places(shape, max(abs(low), abs(high)))
        return _between(low, high, places, rf"(?:\.[0-9]{{1,{places}}})?" if places else "")
    if step == 1:
        return _between(low, high, 0, "")
    return _multiples(shape, low, high, step)


def _allows(shape: Shape, value: float) -> bool:
    above = all(value > bound or (value == bound and not exclusive) for bound, exclusive in shape.lower)
    below = all(value < bound or (value == bound and not exclusive) for bound, exclusive in shape.upper)
    steps = [part.step for part in shape.parts if part.step]
    return above and below and all(_decimal(value) % _decimal(step) == 0 == value / step % 1 for step in steps)


def _listed(values: list[float]) -> Expression:
    return Terminal(" | ".join(literal(json.dumps(value)) for value in values)) if values else NOTHING


def _decimal(value: float) -> Fraction:
    """A number as it is written, so that 0.1 is a tenth."""
    return Fraction(repr(value)) if abs(value) < _LARGEST_EXACT else Fraction(value)


def _step(shape: Shape, whole: bool) -> Fraction | None:
    """The least common multiple of the `multipleOf` keywords."""
    steps = []
    for part in shape.parts:
        if part.step is None:
            continue
        if _decimal(part.step) != Fraction(part.step):
            raise GrammarError(
                f"{part.place}: multipleOf {part.step} cannot be enforced, because validators that compute with floats "
                "reject many of its multiples; count in a smaller unit, such as cents"
            )
        steps.append(Fraction(part.step))
    if not steps:
        return None
    denominator = 1 if whole else math.gcd(*(step.denominator for step in steps))
    return Fraction(math.lcm(*(step.numerator for step in steps)), denominator)


def _range(shape: Shape, whole: bool) -> tuple[Fraction, Fraction]:
    """The least and the greatest value."""

    def above(bound: float, exclusive: bool) -> Fraction:
        if whole:
            return Fraction(math.floor(bound) + 1 if exclusive else math.ceil(bound))
        nearest = float(bound)
        if nearest < bound or (exclusive and nearest == bound):
            nearest = math.nextafter(nearest, sys.float_info.max)
        return _decimal(nearest)

    lows = [above(bound, exclusive) for bound, exclusive in shape.lower]
    highs = [-above(-bound, exclusive) for bound, exclusive in shape.upper]
    reach = max([Fraction(_LARGEST), *(10 * low for low in lows), *(-10 * high for high in highs)])
    return max(lows, default=-reach), min(highs, default=reach)


def _places(shape: Shape, largest: Fraction) -> int:
    """Enough decimals for a float of this size, and for the bounds as they are written."""
    places = _DECIMALS
    while 0 < largest * 10 ** (places - _DECIMALS + 1) < 1:
        places += 1
    while any(_decimal(bound) * 10**places % 1 for bound, _ in shape.lower + shape.upper):
        places += 1
    return places


def _multiples(shape: Shape, low: Fraction, high: Fraction, step: Fraction) -> Expression:
    counts = range(math.ceil(low / step), math.floor(high / step) + 1)
    if counts.stop - counts.start <= _MOST_LISTED:
        return _listed([float(count * step) if count * step % 1 else int(count * step) for count in counts])
    least, most = max(math.ceil(low), -_LARGEST_EXACT), min(math.floor(high), _LARGEST_EXACT)
    if step.denominator == 1 and step <= _LARGEST_DIVISOR and least + step <= most:
        # Only llguidance's own JSON compiler has a lexeme for divisibility. It reads the bounds as floats.
        schema = {"type": "integer", "multipleOf": int(step), "minimum": least, "maximum": most}
        return Verbatim("%json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}}))
    if step.numerator == 1 and step.denominator <= _MOST_LISTED:
        endings = "|".join(repr(float(count * step))[2:] for count in range(step.denominator))
        places = step.denominator.bit_length()
        return _between(counts[0] * step, counts[-1] * step, places, rf"(?:\.(?:{endings}))?")
    place = next(part.place for part in shape.parts if part.step)
    raise GrammarError(f"{place}: this multipleOf can only be enforced between bounds up to {_MOST_LISTED} steps apart")


def _between(low: Fraction, high: Fraction, places: int, fraction: str) -> Expression:
    """The numbers from `low` to `high` that end as `fraction` says, with at most so many decimals."""
    first, last = math.ceil(low * 10**places), math.floor(high * 10**places)
    signs = []
    for sign, least, most in (("", max(first, 0), last), ('"-" ', max(-last, 1), -first)):
        if least <= most:
            sides = f"/{_at_least(*_digits(least, places))}/ & /{_at_most(*_digits(most, places))}/"
            signs.append(f"{sign}(/(?:0|[1-9][0-9]*){fraction}/ & {sides})")
    return Terminal(" | ".join(signs)) if signs else NOTHING


def _digits(scaled: int, places: int) -> tuple[str, str]:
    whole, fraction = divmod(scaled, 10**places)
    return str(whole), str(fraction).zfill(places).rstrip("0")


def _at_least(whole: str, fraction: str) -> str:
    """A regex for the numbers without a sign that are longer, greater at their first difference, or no less."""
    options = [f"[0-9]{{{len(whole) + 1},}}{_ANY_FRACTION}", *_differing(whole, fraction, greater=True)]
    return "|".join([*options, rf"{whole}\.{fraction}[0-9]*" if fraction else whole + _ANY_FRACTION])


def _at_most(whole: str, fraction: str) -> str:
    options = [f"[0-9]{{1,{len(whole) - 1}}}{_ANY_FRACTION}"] if len(whole) > 1 else []
    options += [whole, *(rf"{whole}\.{fraction[:end]}0*" for end in range(len(fraction) + 1))]
    return "|".join([*options, *_differing(whole, fraction, greater=False)])


def _differing(whole: str, fraction: str, *, greater: bool) -> list[str]:
    """For each digit of a number, a regex for those that first differ from it there."""
    options = []
    for index, digit in enumerate(map(int, whole + fraction)):
        if digit == (9 if greater else 0):
            continue
        other = f"[{digit + 1}-9]" if greater else f"[0-{digit - 1}]"
        if index < len(whole):
            options.append(f"{whole[:index]}{other}[0-9]{{{len(whole) - index - 1}}}{_ANY_FRACTION}")
        else:
            options.append(rf"{whole}\.{fraction[: index - len(whole)]}{other}[0-9]*")
    return options
