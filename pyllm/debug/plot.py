"""Draws errors by layer, on a logarithmic scale."""

import math
from collections.abc import Mapping
from xml.sax.saxutils import escape

_LOWEST_POWER = -8
_EIGHTHS = " ▏▎▍▌▋▊▉"
_ROW, _LABELS, _DECADE = 18, 110, 60


def bar(error: float, *, plain: bool = False) -> str:
    """Three columns for each power of ten."""
    whole, part = divmod(round(_decades(error) * 3 * 8), 8)
    return "#" * whole if plain else "█" * whole + _EIGHTHS[part].strip()


def svg(errors: Mapping[str, float], diverging: str | None) -> str:
    width, bottom = _LABELS - _LOWEST_POWER * _DECADE + 30, _ROW * (len(errors) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LABELS}" y="{_ROW}">The largest relative error in each layer</text>',
    ]
    for decade in range(1 - _LOWEST_POWER):
        x = _LABELS + decade * _DECADE
        parts.append(f'<path d="M{x} {1.5 * _ROW}V{bottom}" stroke="#ddd"/>')
        parts.append(f'<text x="{x}" y="{bottom + _ROW}" text-anchor="middle">1e{decade + _LOWEST_POWER}</text>')
    for row, (layer, error) in enumerate(errors.items(), 2):
        length, colour = _decades(error) * _DECADE, "#c0392b" if layer == diverging else "#2c6fbb"
        parts.append(f'<text x="{_LABELS - 8}" y="{row * _ROW + 10}" text-anchor="end">{escape(layer)}</text>')
        parts.append(f'<rect x="{_LABELS}" y="{row * _ROW}" width="{length:.1f}" height="12" fill="{colour}"/>')
    return "\n".join([*parts, "</svg>\n"])


def _decades(error: float) -> float:
    """Any error at all shows."""
    return min(max(math.log10(error) - _LOWEST_POWER, 0.1), -_LOWEST_POWER) if error else 0
