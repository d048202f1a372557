import os
import shutil
from pathlib import Path

import torch
from torch_ranks import colligo_run, execute

from colligo import _paths

KINDS = ["allreduce", "broadcast", "reduce", "allgather", "_allgather_base", "reduce_scatter", "_reduce_scatter_base"]
KINDS += ["gather", "scatter", "recv", "recvAnysource"]


def test_ten_thousand_queued_calls_of_each_kind_without_python(tmp_path):
    build_tree = _paths.LIBRARY_DIR.resolve().parent
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    execute("cmake", "--install", build_tree, "--prefix", prefix)
    # Paths relative to the temporary folder let ccache recognise the compilations of an earlier run.
    cached = (
        {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": str(tmp_path)} if shutil.which("ccache") else {}
    )
    prefixes = os.pathsep.join([str(prefix), str(Path(torch.__file__).parent)])
    execute("cmake", "-S", Path(__file__).parent / "libtorch", "-B", build, CMAKE_PREFIX_PATH=prefixes, **cached)
    execute("cmake", "--build", build, "--parallel", "2", limit=900, **cached)
    program = build / "queued_calls"
    assert "python" not in execute("readelf", "--dynamic", program).split("(RUNPATH)")[0]

    output = colligo_run(2, program, "10000")
    assert output.splitlines() == [f"10000 {kind} by {way}" for way in ("wait", "future") for kind in KINDS]
