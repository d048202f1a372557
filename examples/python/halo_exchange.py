"""Heat diffusion on a plate that is cut into a grid of tiles, one for each rank, checked against one process.

colligo run -n 4 python examples/python/halo_exchange.py
"""

import math

import numpy as np
from numpy.typing import NDArray

import colligo
from colligo import NO_RANK, WORLD

Matrix = NDArray[np.float64]

SIDE, STEPS = 60, 25


def relax(tile: Matrix) -> float:
    """Sets each inner cell to the mean of its four neighbours, and returns the largest change."""
    mean = (tile[:-2, 1:-1] + tile[2:, 1:-1] + tile[1:-1, :-2] + tile[1:-1, 2:]) / 4
    change = np.abs(mean - tile[1:-1, 1:-1]).max()
    tile[1:-1, 1:-1] = mean
    return float(change)


def main() -> None:
    colligo.init_process_group()

    rows = max(n for n in range(1, math.isqrt(WORLD.size) + 1) if WORLD.size % n == 0)
    columns = WORLD.size // rows
    row, column = divmod(WORLD.rank, columns)
    up = WORLD.rank - columns if row > 0 else NO_RANK
    down = WORLD.rank + columns if row < rows - 1 else NO_RANK
    left = WORLD.rank - 1 if column > 0 else NO_RANK
    right = WORLD.rank + 1 if column < columns - 1 else NO_RANK

    # The plate's border keeps its temperature. A tile has a halo of one cell: the border, or its neighbours' edges.
    plate = WORLD.broadcast_object(np.random.default_rng(0).random((SIDE + 2, SIDE + 2)) if WORLD.rank == 0 else None)
    top, bottom = SIDE * row // rows, SIDE * (row + 1) // rows
    first, last = SIDE * column // columns, SIDE * (column + 1) // columns
    tile = plate[top : bottom + 2, first : last + 2].copy()

    for _ in range(STEPS):
        WORLD.sendrecv(tile[-1], down, tile[1], up)
        WORLD.sendrecv(tile[0], up, tile[-2], down)
        WORLD.sendrecv(tile[:, -1], right, tile[:, 1], left)
        WORLD.sendrecv(tile[:, 0], left, tile[:, -2], right)
        change = WORLD.all_reduce(relax(tile), "max")

    tiles = WORLD.gather_object(tile[1:-1, 1:-1])
    if tiles is not None:
        assert change == [relax(plate) for _ in range(STEPS)][-1]
        whole = np.block([tiles[start : start + columns] for start in range(0, WORLD.size, columns)])
        np.testing.assert_array_equal(whole, plate[1:-1, 1:-1])
        print(f"{rows} x {columns} tiles agree with one process; the last step changed a cell by {change:.4f}")


if __name__ == "__main__":
    main()
