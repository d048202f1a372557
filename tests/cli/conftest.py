import subprocess
from subprocess import DEVNULL, PIPE

import pytest
from launching import default_signals, finish


@pytest.fixture(params=[[], ["--hosts", "127.0.0.1,127.0.0.2"]], ids=["here", "agents"])
def start(request, colligo_command, tmp_path):
    """Starts ranks directly, or through two agents on this host as if they were on two."""
    jobs = []

    def start(ranks, *arguments, prefix=(), **options):
        defaults = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "cwd": tmp_path, "preexec_fn": default_signals}
        command = [*prefix, colligo_command, "run", "-n", str(ranks), *request.param, *arguments]
        jobs.append(subprocess.Popen(command, **{"bufsize": 0, **defaults, **options}))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
        job.wait()


@pytest.fixture
def run(start):
    return lambda *arguments, **options: finish(start(*arguments, **options))
