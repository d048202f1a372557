import functools
import shutil
from collections.abc import Callable
from pathlib import Path

import pytest
from mpi_jobs import HERE, build


@pytest.fixture(scope="session", autouse=True)
def require_mpich(unavailable: Callable[[str], None], colligo_command: Path) -> None:
    if shutil.which("mpicc.mpich") is None:
        unavailable("MPICH's compiler is not installed")


@pytest.fixture(scope="session")
def program(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Path]:
    """Builds a file of programs/, once."""
    folder = tmp_path_factory.mktemp("mpi")
    return functools.cache(lambda name: build(HERE / "programs" / name, folder / Path(name).stem))
