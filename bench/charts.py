"""The manual's two charts, as SVG."""
import html
import math

OURS, THEIRS, GRID = "#1a6fb0", "#c2571a", "#ccc"


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{html.escape(words)}</text>'


def line(points: list[tuple[float, float]], colour: str, width: int = 1) -> str:
    path = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def picture(width: int, height: int, title: str, parts: list[str]) -> str:
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
                      'font-family="sans-serif" font-size="13">', '<rect width="100%" height="100%" fill="#fff"/>',
                      text(10, 20, title), *parts, "</svg>\n"])


def speed_ups(rows: dict[str, float], title: str) -> str:
    """Bars on a logarithmic scale, from 1."""
    def place(times: float) -> float:
        return 450 + 110 * math.log10(times)

    bottom = 40 + 24 * len(rows)
    parts = []
    for mark in (0.5, 1, 2, 10, 100):
        parts += [line([(place(mark), 34), (place(mark), bottom)], GRID),
                  text(place(mark), bottom + 16, f"{mark}", "middle")]
    for index, (name, times) in enumerate(rows.items()):
        y = 50 + 24 * index
        parts += [text(10, y + 5, name), line([(place(1), y), (place(times), y)], OURS if times >= 1 else THEIRS, 14),
                  text(place(max(times, 1)) + 6, y + 5, f"{times:.3g} times")]
    return picture(800, bottom + 26, title, parts)


def rates_by_size(series: dict[str, dict[int, float]], title: str) -> str:
    sizes = list(next(iter(series.values())))
    top = 5 * math.ceil(max(rate for rates in series.values() for rate in rates.values()) / 5)

    def place(size: int, rate: float) -> tuple[float, float]:
        return 50 + 500 * math.log(size / sizes[0], sizes[-1] / sizes[0]), 260 - 220 * rate / top

    parts = [text(place(size, 0)[0], 280, f"{size >> 10} KiB" if size >> 10 else f"{size} B", "middle")
             for size in sizes]
    for rate in range(0, top + 1, 5):
        left = place(sizes[0], rate)
        parts += [line([left, place(sizes[-1], rate)], GRID), text(left[0] - 8, left[1] + 4, str(rate), "end")]
    for index, (colour, (name, rates)) in enumerate(zip((OURS, "#7db4dd", THEIRS), series.items())):
        parts += [line([place(*point) for point in rates.items()], colour, 3),
                  text(570, 60 + 20 * index, name, colour=colour)]
    return picture(800, 295, title, parts)
