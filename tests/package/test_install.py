"""Each way of installing gives a package that works on its own. These tests build wheels and need a package index."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]

sys.path.append(str(CHECKOUT / "tools"))
from wheel_toolchain import Toolchain  # noqa: E402

# What any Linux with a C++ runtime has.
BASE_LIBRARIES = {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s", "libstdc++"}
OPENSSL = {"libssl", "libcrypto", "libz", "libzstd"}  # A build from source takes the system's, and what that needs.
TORCH_LIBRARIES = {"libtorch_cpu", "libc10"}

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


def new_environment(root):
    run(sys.executable, "-m", "venv", root / "an environment", cwd=root)
    return root / "an environment"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """What `./dev wheel` writes, with an adapter for the installed torch alone."""
    folder = tmp_path_factory.mktemp("dist")
    torch = metadata.version("torch").partition("+")[0]
    run("./dev", "wheel", "--python", sysconfig.get_python_version(), "--torch", torch, "--out", folder, cwd=CHECKOUT)
    return folder


@pytest.fixture(scope="module")
def portable(dist, tmp_path_factory):
    """A new environment with the manylinux wheel."""
    environment = new_environment(tmp_path_factory.mktemp("wheel"))
    run(environment / "bin/python", "-m", "pip", "install", "--no-index", *dist.glob("*.whl"), cwd=environment)
    return environment


@pytest.fixture(scope="module", params=["folder", "git", "wheel"])
def venv(request, tmp_path_factory):
    """A new environment with the package, whose sources and build tree are gone."""
    if request.param == "wheel":
        return request.getfixturevalue("portable")
    root = tmp_path_factory.mktemp(request.param)
    scratch, environment = root / "scratch", new_environment(root)
    source = scratch / "source"
    copy_checkout(source)
    # With the compiler, the flags and the relative paths of the `dev` preset, ccache has most objects already.
    cached = {"SKBUILD_BUILD_DIR": "build", "CMAKE_ARGS": "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"}
    cached |= {"CCACHE_BASEDIR": str(scratch), "TMPDIR": str(scratch), "CXX": os.environ.get("CXX", "c++")}
    target = "." if request.param == "folder" else f"git+{source.as_uri()}"
    run(environment / "bin/python", "-m", "pip", "install", target, cwd=source, **cached)
    shutil.rmtree(scratch)
    return environment


def package_of(environment):
    [folder] = environment.glob("lib/python*/site-packages/colligo")
    return folder


@pytest.fixture
def package(venv):
    return package_of(venv)


def binaries_of(package):
    return [package / "bin/colligo", *package.rglob("*.so"), *package.rglob("*.so.*")]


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
    binaries = binaries_of(package)
    assert {"libcolligo.so", "cuda.so", "nccl.so"} <= {binary.name for binary in binaries}
    for binary in binaries:
        if binary.name == "xpu.so":  # Built only beside a SYCL runtime, and loaded only if that is there.
            continue
        needs = [
            line.strip().partition(" => ") for line in run("ldd", binary, cwd=package).splitlines() if "=>" in line
        ]
        outside = {name.partition(".so")[0] for name, _, path in needs if not path.startswith(str(package))}
        assert outside <= BASE_LIBRARIES | OPENSSL | (TORCH_LIBRARIES if "prebuilt" in binary.parts else set()), binary


def test_what_type_checkers_and_the_torch_adapter_need_is_there(package):
    def names(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.[ch]pp")}

    assert (package / "py.typed").is_file()
    assert (package / "_core.pyi").is_file()
    assert names(package / "include") == names(CHECKOUT / "include")
    assert names(package / "torch/src") == names(CHECKOUT / "bindings/torch") != set()


def test_dist_holds_an_sdist_and_a_manylinux_wheel(dist):
    wheel, sdist = sorted(file.name for file in dist.iterdir())
    version = re.fullmatch(r"colligo-(.+)\.tar\.gz", sdist)[1]
    python = "cp{}{}".format(*sys.version_info)
    assert wheel == f"colligo-{version}-{python}-{python}-manylinux_2_28_{platform.machine()}.whl"


def test_the_wheel_has_the_plugins_and_the_notices(portable):
    package = package_of(portable)
    plugins = {plugin.stem for plugin in package.glob("lib/colligo/*.so")}
    assert plugins == {"cuda", "hip", "nccl", "rccl", "ccl", "mpi", "ucx"}
    notices = {file.relative_to(package).parts[1] for file in package.glob("licenses/**/*") if file.is_file()}
    assert notices == {
        *("asio", "cli11", "fmt", "hwy", "libstdc++", "nanobind", "nlohmann_json"),
        *("openssl", "robin_map", "torch", "ucx"),
    }


def test_the_wheels_libraries_keep_their_names_and_search_no_folder_of_the_build(portable):
    for binary in binaries_of(package_of(portable)):
        dynamic = run("readelf", "--dynamic", binary, cwd=portable)
        if ".so." in binary.name:
            assert f"Library soname: [{binary.name}]" in dynamic, binary
        for folders in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", dynamic):
            assert all(folder.startswith("$ORIGIN") for folder in folders.split(":")), binary


def test_the_wheel_shares_the_state_of_the_cpp_runtime_and_no_symbol_of_openssl(portable):
    package = package_of(portable)
    for binary in binaries_of(package):
        symbols = run("nm", "--dynamic", binary, cwd=portable)
        assert not re.findall(r" (?:SSL|TLS|EVP|BIO|ERR|RAND|OPENSSL|OSSL|CRYPTO)_\w+", symbols), binary
    imported = run("nm", "--dynamic", "--undefined-only", package / "lib/libcolligo.so", cwd=portable)
    assert all(f" {symbol}@" in imported for symbol in ("__cxa_throw", "__cxa_begin_catch", "_ZSt11__once_call"))


def test_the_wheel_runs_on_the_oldest_glibc_and_libstdcxx_that_its_tag_allows(portable):
    toolchain = Toolchain.install(sysconfig.get_python_version())
    [loader] = toolchain.prefix.glob("*/sysroot/lib64/ld-2.28.so")
    old = [loader, "--library-path", f"{loader.parent}:{toolchain.home / 'runtime/lib'}:{toolchain.prefix / 'lib'}"]
    package = package_of(portable)
    assert run(*old, package / "bin/colligo", "--version", cwd=portable).startswith("colligo ")
    job = [portable / "bin/colligo", "run", "-n", "2", *old, toolchain.python, "-c", JOB]
    output = run(*job, cwd=portable, PYTHONPATH=str(package.parent))
    assert sorted(output.splitlines()) == [f"{rank} 3.0 20.0" for rank in range(2)]


def test_torch_needs_no_compiler_and_no_writable_folder_with_the_wheel(portable):
    nothing = dict.fromkeys(["PATH", "CXX", "HOME", "XDG_CACHE_HOME", "TMPDIR"], "/dev/null/nothing")
    nothing["PYTHONPATH"] = sysconfig.get_path("purelib")  # It has torch. Its own Colligo needs a .pth file to be seen.
    script = Path(__file__).with_name("first_call.py")
    output = run(portable / "bin/colligo", "run", "-n", "2", portable / "bin/python", script, cwd=portable, **nothing)
    assert output.count("init and the first call took") == 2
    assert "its adapter came with the package" in run(portable / "bin/colligo", "doctor", cwd=portable, **nothing)
