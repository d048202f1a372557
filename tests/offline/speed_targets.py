"""The speed targets on a GPU, and how the figures of torch_bench.py compare with them."""

import dataclasses
import re

MIB = 1 << 20

# A row of torch_bench.py's table for two backends: the size, then each backend's microseconds and ratio.
_ROW = re.compile(r"^all_reduce +(\d+) +([\d.]+) +[\d.]+x +([\d.]+) +[\d.]+x$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """A run of torch_bench.py that times all_reduce on a route of Colligo's and on one of torch's backends."""

    route: str
    peer: str
    ranks: int
    sizes: tuple[int, ...]
    device: str = "cuda"

    @property
    def arguments(self) -> list[str]:
        flags = f"-n {self.ranks} --device {self.device} --backends {self.route} {self.peer} --ops all_reduce --sizes"
        return [*flags.split(), *map(str, self.sizes)]

    def judge(self, size: int, ours: float, theirs: float) -> tuple[str, str, bool]:
        """The target at this size, the measured value, and whether that meets it. Times are in microseconds."""
        if self.peer == "gloo":
            return "at least 3x as fast", f"{theirs / ours:.2f}x", theirs >= 3 * ours
        if size >= 4 * MIB:
            return "at most 3% slower", f"{ours / theirs - 1:+.1%}", ours <= 1.03 * theirs
        return "at most 10 µs slower", f"{ours - theirs:+.1f} µs", ours <= theirs + 10

    def rows(self, output: str) -> list[list[str]]:
        """The cells under COLUMNS for each size. A run that was cut short still gives the sizes that it reached."""
        times = {int(size): (float(ours), float(theirs)) for size, ours, theirs in _ROW.findall(output)}
        rows = []
        for size in self.sizes:
            cells = ["", "", "", "", "not measured"]
            if size in times:
                target, measured, met = self.judge(size, *times[size])
                cells = [*map(str, times[size]), target, measured, "met" if met else "missed"]
            rows.append([self.route, self.peer, self.device, str(self.ranks), str(size), *cells])
        return rows


COLUMNS = ["route", "peer", "tensors", "ranks", "bytes", "route, µs", "peer, µs", "target", "measured", "outcome"]


def staged(ranks: int) -> Comparison:
    return Comparison("colligo-shm", "gloo", ranks, (MIB, 4 * MIB, 16 * MIB, 64 * MIB))


def vendor(ranks: int, kind: str) -> Comparison:
    """On ROCm, torch's "nccl" is RCCL."""
    route = "colligo-rccl" if kind == "hip" else "colligo-nccl"
    return Comparison(route, "nccl", ranks, (32, 1 << 10, 1 << 14, 1 << 18, MIB, 4 * MIB, 16 * MIB, 64 * MIB))
