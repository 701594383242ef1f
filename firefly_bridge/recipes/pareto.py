"""The best trades of size against loss."""

from collections.abc import Sequence

Point = tuple[float, float]  # Bytes and loss. Less of each is better.


def pareto(points: Sequence[Point]) -> tuple[list[int], int]:
    """The positions of the points that no other beats, smallest first, and the position of the knee."""
    frontier = []
    for position, point in enumerate(points):
        if not any(_beats(other, point) for other in points):
            frontier.append(position)
    frontier.sort(key=lambda position: points[position])
    return frontier, _knee(points, frontier)


def _beats(first: Point, second: Point) -> bool:
    return first != second and first[0] <= second[0] and first[1] <= second[1]


def _knee(points: Sequence[Point], frontier: list[int]) -> int:
    """The point furthest from the line between the frontier's ends. If there is none between them, the largest."""
    least_bytes, most_loss = points[frontier[0]]
    most_bytes, least_loss = points[frontier[-1]]
    if len(frontier) < 3 or least_bytes == most_bytes:
        return frontier[-1]

    def distance(position: int) -> float:
        nbytes, loss = points[position]
        # Scaled to the unit square, the ends lie on x + y = 1.
        x = (nbytes - least_bytes) / (most_bytes - least_bytes)
        y = (loss - least_loss) / (most_loss - least_loss)
        return abs(x + y - 1)

    return max(frontier, key=distance)
