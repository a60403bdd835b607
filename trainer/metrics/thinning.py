"""A curve of any length in a fixed amount of memory."""

from operator import itemgetter

Point = tuple[int, float]


class ThinnedSeries:
    """Keeps both ends, and the lowest and highest point of each stretch, so that spikes show."""

    MOST_STRETCHES = 1000

    def __init__(self) -> None:
        self._stretches: list[list[Point]] = []
        self._ends: list[Point] = []
        self._count, self._stride = 0, 1

    def add(self, step: int, value: float) -> None:
        stretches, point = self._stretches, (step, value)
        self._ends[1:] = [point]
        if self._count == self.MOST_STRETCHES * self._stride:
            pairs = zip(stretches[::2], stretches[1::2], strict=True)
            stretches[:] = [_extremes(first + second) for first, second in pairs]
            self._stride *= 2
        if self._count % self._stride == 0:
            stretches.append([point, point])
        elif not stretches[-1][0][1] <= value <= stretches[-1][1][1]:
            stretches[-1] = _extremes([*stretches[-1], point])
        self._count += 1

    def points(self) -> list[Point]:
        return sorted({point for points in (self._ends, *self._stretches) for point in points})


def _extremes(points: list[Point]) -> list[Point]:
    return [min(points, key=itemgetter(1)), max(points, key=itemgetter(1))]
