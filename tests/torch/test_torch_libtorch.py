import os
import shutil
from pathlib import Path

import pytest
import torch
from torch_ranks import colligo_run, execute

from colligo import _paths

KINDS = ["allreduce", "broadcast", "reduce", "allgather", "_allgather_base", "reduce_scatter", "_reduce_scatter_base"]
KINDS += ["gather", "scatter", "recv", "recvAnysource"]


BUILD_TREE = _paths.LIBRARY_DIR.resolve().parent
SIMULATED = BUILD_TREE / "tests" / "device-libraries"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libtorch")
    prefix, build = folder / "prefix", folder / "build"
    execute("cmake", "--install", BUILD_TREE, "--prefix", prefix)
    settings = {"CMAKE_PREFIX_PATH": os.pathsep.join([str(prefix), str(Path(torch.__file__).parent)])}
    if shutil.which("ccache"):  # With relative paths, it recognises the compilations of an earlier run.
        settings |= {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": str(folder)}
    driver = f"-DSIMULATED_CUDA={SIMULATED / 'libcuda.so.1'}"
    execute("cmake", "-S", Path(__file__).parent / "libtorch", "-B", build, driver, **settings)
    execute("cmake", "--build", build, "--parallel", "2", limit=900, **settings)
    return build


def test_ten_thousand_queued_calls_of_each_kind_without_python(programs):
    program = programs / "queued_calls"
    assert "libpython" not in execute("ldd", program)
    output = colligo_run(2, program, "10000")
    assert output.splitlines() == [f"10000 {kind} by {way}" for way in ("wait", "future") for kind in KINDS]


@pytest.mark.parametrize("language", ["python", "c++"])
@pytest.mark.parametrize("route", ["shm", "nccl"])
def test_stream_order_on_simulated_gpus(programs, route, language):
    command = [programs / "stream_order", route, language]
    output = execute(_paths.COMMAND, "run", "-n", "2", *command, LD_LIBRARY_PATH=str(SIMULATED))
    assert [line for line in output.splitlines() if "invalid" not in line] == ["in order"] * 2
