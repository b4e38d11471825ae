"""Bars for each workload, as SVG."""

from collections.abc import Mapping, Sequence
from html import escape

_LABELS, _COLUMN, _BAR, _ROW, _TOP = 170, 220, 160, 24, 56


def draw(title: str, workloads: Sequence[str], rates: Mapping[str, Sequence[float]]) -> str:
    """Each workload has its own scale."""
    width, height = _LABELS + _COLUMN * len(workloads), _TOP + _ROW * len(rates) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="20" font-weight="bold">{escape(title)}</text>',
    ]
    for row, name in enumerate(rates):
        parts.append(f'<text x="8" y="{_TOP + _ROW * row + 14}">{escape(name)}</text>')
    for column, workload in enumerate(workloads):
        x, longest = _LABELS + _COLUMN * column, max(each[column] for each in rates.values())
        parts.append(f'<text x="{x}" y="{_TOP - 10}">{escape(workload)}</text>')
        for row, (name, each) in enumerate(rates.items()):
            y, length = _TOP + _ROW * row, round(_BAR * each[column] / longest)
            colour = "#2563eb" if name.startswith("cpu") else "#9ca3af"
            parts.append(f'<rect x="{x}" y="{y}" width="{length}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{x + length + 5}" y="{y + 14}">{each[column]:,.0f}</text>')
    return "\n".join([*parts, "</svg>\n"])
