"""Each way of installing gives a package that works on its own. These tests build wheels and need a package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

# What any Linux with a C++ runtime has.
BASE_LIBRARIES = {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}

JOB = """
import array, colligo
colligo.init_process_group()
data = array.array("d", [colligo.get_rank() + 1, 10])
colligo.WORLD.all_reduce(data)
print(colligo.get_rank(), *data)
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    result = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_checkout(to):
    """Makes a repository of the working tree as it is now."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (to / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, to / name)
    run("git", "init", "--quiet", cwd=to)
    run("git", "add", ".", cwd=to)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "--quiet", "--no-gpg-sign", "-m", "Copy", cwd=to)


@pytest.fixture(scope="module", params=["folder", "wheel", "git"])
def venv(request, tmp_path_factory):
    """A new environment with the package, whose sources and build tree are gone."""
    root = tmp_path_factory.mktemp(request.param)
    scratch, environment = root / "scratch", root / "an environment"
    source = scratch / "source"
    copy_checkout(source)
    run(sys.executable, "-m", "venv", environment, cwd=root)

    def pip(*args):
        # With the compiler, the flags and the relative paths of the `dev` preset, ccache has most objects already.
        cached = {"SKBUILD_BUILD_DIR": "build", "CMAKE_ARGS": "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"}
        cached |= {"CCACHE_BASEDIR": str(scratch), "TMPDIR": str(scratch), "CXX": os.environ.get("CXX", "c++")}
        run(environment / "bin/python", "-m", "pip", *args, cwd=source, **cached)

    if request.param == "wheel":
        pip("wheel", "--wheel-dir", "dist", ".")
        pip("install", "--no-index", *source.glob("dist/colligo-*.whl"))
    else:
        pip("install", "." if request.param == "folder" else f"git+{source.as_uri()}")
    shutil.rmtree(scratch)
    return environment


@pytest.fixture
def package(venv):
    [folder] = venv.glob("lib/python*/site-packages/colligo")
    return folder


def test_the_command_runs_a_job(venv):
    output = run(venv / "bin/colligo", "run", "-n", "3", venv / "bin/python", "-c", JOB, cwd=venv)
    assert sorted(output.splitlines()) == [f"{rank} 6.0 30.0" for rank in range(3)]


def test_the_package_the_library_and_the_command_have_one_version(venv):
    script = "import colligo, importlib.metadata as m; print(colligo.__version__, m.version('colligo'))"
    library, distribution = run(venv / "bin/python", "-c", script, cwd=venv).split()
    assert library == distribution
    assert run(venv / "bin/python", "-m", "colligo", "--version", cwd=venv) == f"colligo {library}\n"


@pytest.mark.parametrize("name", ["libmpi.so.12", "libmpich.so.12", "libmpi.so"])
def test_the_mpi_library_runs_a_job(venv, package, name):
    job = [venv / "bin/colligo", "run", "-n", "2", venv / "bin/python", CHECKOUT / "tests/mpi/programs/together.py"]
    assert run(*job, name, cwd=venv, LD_LIBRARY_PATH=str(package / "lib/colligo/mpi")) == "Colligo: 3\n"


def test_nothing_else_is_installed(venv):
    lines = run(venv / "bin/python", "-m", "pip", "list", "--format=freeze", cwd=venv).splitlines()
    assert {line.partition("==")[0] for line in lines} - {"pip", "setuptools"} == {"colligo"}


def test_no_other_system_library_is_needed(package):
    binaries = [package / "bin/colligo", *package.glob("*.so"), *package.glob("lib/**/*.so*")]
    assert {"libcolligo.so", "cuda.so", "nccl.so"} <= {binary.name for binary in binaries}
    for binary in binaries:
        if binary.name == "xpu.so":  # Built only beside a SYCL runtime, and loaded only if that is there.
            continue
        needs = [
            line.strip().partition(" => ") for line in run("ldd", binary, cwd=package).splitlines() if "=>" in line
        ]
        outside = {name.partition(".so")[0] for name, _, path in needs if not path.startswith(str(package))}
        assert outside <= BASE_LIBRARIES, binary


def test_what_type_checkers_and_the_torch_adapter_need_is_there(package):
    def names(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.[ch]pp")}

    assert (package / "py.typed").is_file()
    assert (package / "_core.pyi").is_file()
    assert names(package / "include") == names(CHECKOUT / "include")
    assert names(package / "torch/src") == names(CHECKOUT / "bindings/torch") != set()
