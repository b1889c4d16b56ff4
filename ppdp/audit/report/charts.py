"""Lays out line charts of the metrics. The template draws them as SVG."""

import math
from dataclasses import dataclass
from typing import Any

WIDTH, HEIGHT = 360, 220
LEFT, RIGHT, TOP, BOTTOM = 52, 342, 10, 180
MAX_POINTS = 600
_LARGEST = 1e100

_PLOTS = {
    "Privacy spent (ε)": {"epsilon": "ε"},
    "Validation loss": {"eval_loss": "loss"},
    "Validation perplexity": {"eval_perplexity": "perplexity"},
    "Validation accuracy": {"eval_accuracy": "accuracy"},
    "Validation DPO rewards": {
        "eval_reward_chosen": "chosen",
        "eval_reward_rejected": "rejected",
        "eval_reward_margin": "margin",
    },
    "Learning rate": {"learning_rate": "rate"},
}

Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    label: str
    points: list[Point]
    """In the picture's coordinates."""
    first: Point
    last: Point
    """(step, value)."""


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    left_out: int
    """How many values were infinite or not a number."""


def ticks(low: float, high: float, smallest_gap: float = 0) -> list[float]:
    """Round, evenly spaced values that reach from `low` or below to `high` or above."""
    if high - low <= max(1e-4 * abs(high), 1 / _LARGEST):
        margin = abs(high) / 10 if abs(high) > 1 / _LARGEST else 1
        low, high = (max(low - margin, 0) if low >= 0 else low - margin), high + margin
    rough = max((high - low) / 5, smallest_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [count * gap for count in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def thin(points: list[Point]) -> list[Point]:
    """At most about MAX_POINTS, keeping both ends and each stretch's extremes, so that no spike is lost."""
    size = math.ceil(2 * len(points) / MAX_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted({points[0], points[-1], *extremes})


def _label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e9:
            return f"{value / size:g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.5e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:g}"


def _drawable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST


def _chart(title: str, labels: dict[str, str], rows: list[dict[str, Any]]) -> Chart | None:
    logged = {
        label: [(row["step"], row[key]) for row in rows if row.get(key) is not None] for key, label in labels.items()
    }
    series = {label: [point for point in points if all(map(_drawable, point))] for label, points in logged.items()}
    everything = [point for points in series.values() for point in points]
    if not everything:
        return None
    steps, values = zip(*everything, strict=True)
    last_step = max(*steps, 1)
    y_values = ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_values[0]) / (y_values[-1] - y_values[0]), 1)

    return Chart(
        title,
        [
            Line(label, [(x(step), y(value)) for step, value in thin(points)], points[0], points[-1])
            for label, points in series.items()
            if points
        ],
        [(x(step), _label(step)) for step in ticks(0, last_step, smallest_gap=1) if step <= last_step],
        [(y(value), _label(value)) for value in y_values],
        left_out=sum(map(len, logged.values())) - len(everything),
    )


def make_charts(rows: list[dict[str, Any]]) -> list[Chart]:
    """A chart for each known metric that was logged. No other key of a row reaches the page."""
    return [chart for title, labels in _PLOTS.items() if (chart := _chart(title, labels, rows))]
