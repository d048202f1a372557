"""Where the repository and its build are, and how to check a job of the `init_again` program."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

collect_ignore = ["frameworks"]  # It installs them, so it runs only when named, as by `./dev test frameworks`.


def built(path: str) -> Path:
    program = ROOT / "build" / path
    if not program.exists():
        pytest.fail(f"{program} is missing: run ./dev build", pytrace=False)
    return program


@pytest.fixture(scope="session")
def root() -> Path:
    return ROOT


@pytest.fixture(scope="session")
def colligo_command() -> Path:
    return built("bin/colligo")


@pytest.fixture(scope="session")
def init_again() -> Path:
    return built("tests/init_again")


@pytest.fixture(scope="session")
def unavailable() -> Callable[[str], None]:
    """Skips a test for lack of something, which in CI is a failure."""
    return pytest.fail if os.environ.get("CI") == "true" else pytest.skip


@pytest.fixture(scope="session")
def check_jobs(init_again: Path) -> Callable[..., None]:
    """Starts each launcher at once on `init_again`, and expects `copies` separate jobs of `size` ranks from each."""

    def check(launchers: list[list[object]], size: int, copies: int = 1, env: dict[str, str] | None = None) -> None:
        jobs = {
            base: subprocess.Popen(
                [*map(str, launcher), init_again, str(base)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env={**os.environ, "COLLIGO_TIMEOUT": "120", **(env or {})},
            )
            for base, launcher in enumerate(launchers, start=1000)
        }
        try:
            for base, job in jobs.items():
                output, errors = job.communicate(timeout=300)
                assert job.returncode == 0, errors
                sums = " ".join(str(sum(base + rank + turn for rank in range(size))) for turn in range(3))
                expected = [f"{rank}/{size} {sums}" for rank in range(size)] * copies
                assert sorted(output.splitlines()) == sorted(expected), errors
        finally:
            for job in jobs.values():
                job.terminate()
                job.wait()

    return check
