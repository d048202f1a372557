"""k-means on points that are spread over the ranks, checked against one process.

colligo run -n 4 python examples/python/kmeans.py
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import colligo
from colligo import WORLD

Matrix = NDArray[np.float64]

POINTS, DIMENSIONS, CLUSTERS, STEPS = 10_000, 3, 5, 20


def cluster(points: Matrix, centres: Matrix, add_up: Callable[[Matrix], None]) -> Matrix:
    """Lloyd's algorithm. `add_up` turns sums over `points` into sums over all points, in place."""
    for _ in range(STEPS):
        nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
        totals = np.zeros((CLUSTERS, DIMENSIONS + 1))  # The last column counts.
        np.add.at(totals, nearest, np.column_stack([points, np.ones(len(points))]))
        add_up(totals)
        centres = totals[:, :-1] / totals[:, -1:]
    return centres


def main() -> None:
    colligo.init_process_group()

    # Only rank 0 has the data. It deals the points out, and tells everyone where to start.
    shares = [len(share) for share in np.array_split(np.arange(POINTS), WORLD.size)]
    mine = np.empty((shares[WORLD.rank], DIMENSIONS))
    if WORLD.rank == 0:
        random = np.random.default_rng(0)
        sources = random.uniform(-10, 10, (CLUSTERS, DIMENSIONS))
        points = random.normal(sources[np.arange(POINTS) % CLUSTERS])
        start = points[:CLUSTERS]
        WORLD.scatter(mine, np.array_split(points, WORLD.size))
    else:
        start = np.empty((CLUSTERS, DIMENSIONS))
        WORLD.scatter(mine, None)
    WORLD.broadcast(start)

    centres = cluster(mine, start, WORLD.all_reduce)

    if WORLD.rank == 0:
        np.testing.assert_allclose(centres, cluster(points, start, lambda totals: None))
        print(centres.round(2))
        print(f"{WORLD.size} rank(s) agree with one process")


if __name__ == "__main__":
    main()
