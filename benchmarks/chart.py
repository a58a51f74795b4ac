"""Draws docs/speed.svg from the ratios in docs/performance.md.

python -m benchmarks.chart
"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = {
    "CPU": ("Two CPU cores", "#c4622d"),
    "GPU": ("H100, Llama-3-8B's shape", "#2a6fbb"),
    "GPU over HTTP": ("H200, the same over HTTP", "#2a8f6b"),
    "With 8-bit activations": ("H200, 8-bit activations, against the fastest peer", "#1d6e52"),
    "Experts": ("H100, Qwen3-30B-A3B's shape, over HTTP", "#7a52a8"),
}
ROW, LEFT, UNIT = 24, 340, 120  # pixels; UNIT is the peer's speed


def bars(section: str) -> list[tuple[str, float]]:
    """The rows of the section's tables of races: the case, llmc's rate, the peer, its rate and the ratio."""
    text = (DOCS / "performance.md").read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    tables = re.findall(r"^\| Case \| llmc \| Peer .*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    assert tables, f"no table under {section}"
    rows = [[cell.strip(" `x") for cell in line.split("|")[1:6]] for line in "".join(tables).splitlines()]
    return [(f"{case.replace('`', '')}, against {peer}", float(ratio)) for case, _, peer, _, ratio in rows]


def main() -> None:
    shapes, y, widest = [], 8, 0.0
    for section, (title, colour) in SECTIONS.items():
        y += ROW
        shapes.append(f'<text x="10" y="{y - 6}" font-weight="bold">{title}</text>')
        for label, ratio in bars(section):
            shapes.append(f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>')
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{ratio * UNIT:.0f}" height="18" fill="{colour}"/>')
            shapes.append(f'<text x="{LEFT + max(ratio, 1) * UNIT + 6:.0f}" y="{y + 14}">{ratio:.2f}x</text>')
            y, widest = y + ROW, max(widest, ratio)
    shapes.append(f'<path d="M{LEFT + UNIT} {ROW}V{y}" stroke="#222" stroke-dasharray="3 3"/>')
    shapes.append(f'<text x="{LEFT + UNIT}" y="{ROW - 6}" text-anchor="middle">the peer</text>')
    size = f'width="{LEFT + widest * UNIT + 60:.0f}" height="{y + 8}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    (DOCS / "speed.svg").write_text("\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
