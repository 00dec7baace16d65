"""The geometry of a bar chart, in a box that is one unit wide for each bar and 100 high."""

from collections.abc import Sequence
from typing import NamedTuple

HEIGHT = 100
MIN_HEIGHT = 1.5


class Chart(NamedTuple):
    top: int  # the value at the upper edge
    heights: list[float]


def chart(values: Sequence[int]) -> Chart:
    top = _round_up(max(values, default=0))
    return Chart(top, [max(MIN_HEIGHT, round(HEIGHT * v / top, 1)) if v > 0 else 0 for v in values])


def _round_up(value: int) -> int:
    """To an even figure with one significant digit, so that the middle line is round too."""
    scale: int = 10 ** (len(str(max(value, 1))) - 1)
    return next(step * scale for step in (2, 4, 6, 8, 10) if step * scale >= value)
