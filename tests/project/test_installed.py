"""What `cmake --install` leaves is whole, and works wherever it is moved."""

import json
import shlex
import shutil

import pytest
from project_support import COMPILER, ROOT, run


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    home = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", ROOT / "build", "--prefix", home / "first")
    return (home / "first").rename(home / "moved here")


@pytest.fixture
def consumer(tmp_path):
    return shutil.copytree(ROOT / "tests/project/consumer", tmp_path / "consumer")


def check_job(prefix, program, **variables):
    output = run(prefix / "bin/colligo", "run", "-n", 3, program, **variables)
    assert sorted(output.splitlines()) == [f"{rank}: 6 30" for rank in range(3)]


def test_find_package(prefix, consumer):
    run("cmake", "-G", "Ninja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=consumer)
    run("cmake", "--build", "build", cwd=consumer)
    assert f"{prefix}/lib" in run("ldd", consumer / "build/consumer")
    check_job(prefix, consumer / "build/consumer")


def test_pkg_config(prefix, consumer):
    [file] = prefix.glob("**/pkgconfig/colligo.pc")
    flags = run("pkg-config", "--cflags", "--libs", "colligo", PKG_CONFIG_PATH=file.parent)
    run(*COMPILER, "main.cpp", *shlex.split(flags), "-o", "consumer", cwd=consumer)
    check_job(prefix, consumer / "consumer", LD_LIBRARY_PATH=file.parents[1])


def test_the_command_measures(prefix):
    output = run(prefix / "bin/colligo", "bench", "-n", 2, "--sizes", "32", "--json")
    assert [(row["op"], row["bytes"]) for row in json.loads(output)["results"]] == [("all_reduce", 32)]


def test_the_plugins_are_beside_the_library(prefix):
    [library] = prefix.glob("**/libcolligo.so")
    installed = {plugin.name for plugin in library.parent.glob("colligo/*.so")}
    assert installed == {plugin.name for plugin in ROOT.glob("build/lib/colligo/*.so")} != set()


def test_no_text_names_where_it_was_built(prefix):
    for file in [*prefix.glob("**/*.cmake"), *prefix.glob("**/*.pc")]:
        assert str(ROOT) not in file.read_text(), file
