"""Jobs of the `actor` program, for the tests to observe."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
COMMAND = BUILD / "bin/colligo"
ACTOR = BUILD / "tests/actor"
PATIENCE = 120


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith("COLLIGO_")}
    return inherited | {name: str(value) for name, value in variables.items()}


def run(*command, cwd=None, preexec_fn=None, **variables):
    return subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=2 * PATIENCE,
        cwd=cwd,
        preexec_fn=preexec_fn,
        env=environment(**variables),
    )


def colligo(*arguments, **options):
    return run(COMMAND, *arguments, **options)


def act(*scripts, **options):
    """Runs a job with a rank for each script."""
    return colligo("run", "-n", len(scripts), "--grace", PATIENCE, ACTOR, *scripts, **options)


@contextmanager
def held(folder, *scripts, **variables):
    """Yields the pids of the ranks that stop at a gate. Then opens it, and expects the job to end well."""
    folder.mkdir(exist_ok=True)
    with subprocess.Popen(
        [COMMAND, "run", "-n", str(len(scripts)), ACTOR, *scripts],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        cwd=folder,
        env=environment(**variables),
    ) as job:
        try:
            yield dict(map(int, job.stdout.readline().split()) for script in scripts if "gate" in script)
            (folder / "go").touch()
            assert job.wait(PATIENCE) == 0
        finally:
            job.terminate()
