"""The library has MPICH's binary interface, takes its place in every way that programs load it, and is alone."""

import ctypes
import fnmatch
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import pytest
from mpi_jobs import COMMAND, HERE, LIBRARY, ROOT, build, mpich_file, mpiexec, output, run

Programs = Callable[[str], Path]

SOURCES = ROOT / "bindings/mpi"
ROWS = re.findall(r'^\w+\((\w+), \d+, "(\w*)"\)', (SOURCES / "symbols.inc").read_text(), re.MULTILINE)

# Debian's MPICH 4.0 is older than these.
NEWER = (
    "MPI_(LOGICAL[0-9]+|REAL2|COMPLEX4|INTEGER16|ERR_ERRHANDLER|COMM_TYPE_RESOURCE_GUIDED)|MPIX_(BFLOAT16|C_FLOAT16)"
)


def symbols(library: Path) -> set[str]:
    return {line.split()[-1] for line in output("nm", "--dynamic", "--defined-only", library).splitlines()}


def test_every_symbol_of_mpich_is_there() -> None:
    theirs = {name for name in symbols(mpich_file("libmpich.so.12")) if re.match("P?MPIX?_", name)}
    assert len(theirs) > 1000
    assert theirs <= symbols(LIBRARY)


def mpich_headers() -> Path:
    return next(Path("/usr/include").glob("*/mpich"))


def test_the_table_has_mpichs_parameters() -> None:
    headers = [mpich_headers() / name for name in ("mpio.h", "mpi.h", "mpi_proto.h")]
    generated = set(output(sys.executable, ROOT / "tools/mpi_symbols.py", *headers).splitlines())
    assert len(generated) > 500
    assert generated <= set((SOURCES / "symbols.inc").read_text().splitlines())


def test_the_constants_are_mpichs(tmp_path: Path) -> None:
    names = re.findall(r"^  (MPIX?_\w+) = ", (SOURCES / "abi.hpp").read_text(), re.MULTILINE)
    values = [f"(int){name}" for name in names if not re.fullmatch(NEWER, name)]
    values += [f"(int)((char*)&status.{field} - (char*)&status)" for field in ("MPI_SOURCE", "MPI_TAG", "MPI_ERROR")]
    assert len(values) > 150
    prints = "".join(f'printf("%s %d\\n", "{value}", {value});' for value in values)
    main = f"#include <stdio.h>\nint main() {{ MPI_Status status; {prints} }}"
    (tmp_path / "theirs.c").write_text(f"#include <mpi.h>\n{main}")
    (tmp_path / "ours.cpp").write_text(f'#include "abi.hpp"\nusing namespace colligo::mpi;\n{main}')
    output("c++", "-std=c++20", f"-I{SOURCES}", tmp_path / "ours.cpp", "-o", tmp_path / "ours")
    assert output(tmp_path / "ours") == output(build(tmp_path / "theirs.c", tmp_path / "theirs"))


def test_the_page_lists_exactly_what_is_not_supported() -> None:
    """This also fails for a function whose parameters are not those of the table."""
    page = (ROOT / "docs/reference/mpi.md").read_text()
    table = re.search(r"^## What is not supported$.*?^\|(.*?)^$", page, re.MULTILINE | re.DOTALL)[1]
    patterns = re.findall(r"`(MPI[\w*]+)`", table)
    library = ctypes.CDLL(str(LIBRARY.with_name("implementation.so")))
    find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
    find = find(ctypes.c_void_p.in_dll(library, "colligo_mpi_implementation").value)
    missing = {name for name, parameters in ROWS if not find(name.encode(), parameters.encode())}
    listed = {pattern: fnmatch.filter(missing, pattern) for pattern in patterns}
    assert all(listed.values())
    assert missing == {name for names in listed.values() for name in names}


def test_preloading_loads_nothing_else() -> None:
    def mapped(*launcher: object) -> set[str]:
        return set(re.findall(r"/([^/\s]+\.so[\d.]*)$", output(*launcher, "cat", "/proc/self/maps"), re.MULTILINE))

    assert mapped(*mpiexec(1)) - mapped() == {"libmpi.so.12", "libmpich.so.12"}
    assert "_GLOBAL__sub_I" not in output("nm", LIBRARY)


@pytest.mark.parametrize("name", ["libmpich.so.12", "libmpi.so.12"])
def test_a_library_on_the_programs_rpath_is_never_loaded(name: str, tmp_path: Path) -> None:
    """The stand-in has MPICH's name, and ends any process that loads it."""
    functions = "".join(f"void {function}() {{}}" for function, _ in ROWS)
    ending = "__attribute__((constructor)) static void leave() { _exit(9); }"
    (tmp_path / "other.c").write_text(f"#include <unistd.h>\n{ending}{functions}")
    output("cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", tmp_path / "other.c", "-o", tmp_path / name)
    link = [tmp_path / name, f"-Wl,--disable-new-dtags,-rpath,{tmp_path}"]
    program = tmp_path / "program"
    output("cc", f"-I{mpich_headers()}", HERE / "programs/communicators.c", *link, "-o", program)
    assert run(program, LD_LIBRARY_PATH=LIBRARY.parent).returncode == 9
    assert "on 2 ranks" in output(*mpiexec(2, program, "splits"))


@pytest.mark.parametrize("name", ["libmpi.so.12", "libmpich.so.12", "libmpi.so"])
def test_opening_it_later(name: str) -> None:
    assert output(*mpiexec(2, sys.executable, HERE / "programs/together.py", name)) == "Colligo: 3\n"


def test_together_with_colligo_and_torch() -> None:
    script = [sys.executable, HERE / "programs/together.py", "libmpi.so.12", "--with-torch"]
    assert output(*mpiexec(2, *script)) == "Colligo: 3 30 300\n"


def test_a_profiler_can_replace_functions(tmp_path: Path) -> None:
    wrapper = '#include <mpi.h>\n#include <stdio.h>\nint MPI_Finalize() { puts("wrapped"); return PMPI_Finalize(); }'
    (tmp_path / "wrapper.c").write_text(wrapper)
    program = build(HERE / "programs/communicators.c", tmp_path / "program", tmp_path / "wrapper.c")
    assert output(*mpiexec(2, program, "splits")).count("wrapped") == 2


@pytest.mark.parametrize(
    "launcher",
    [
        ["mpirun.mpich", "-launcher", "fork", "-localhost", "127.0.0.1"],
        ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"],
    ],
    ids=["hydra", "openmpi"],
)
def test_under_another_launcher(program: Programs, launcher: list[str], unavailable: Callable[[str], None]) -> None:
    if shutil.which(launcher[0]) is None:
        unavailable(f"{launcher[0]} is not installed")
    rank = ["env", f"LD_PRELOAD={LIBRARY.with_name('libmpich.so.12')}", program("mistakes.c"), "count"]
    assert "MPI_Bcast MPI_INT[5]" in run(*launcher, "-n", 3, *rank).stderr


def test_without_a_launcher(program: Programs) -> None:
    assert "on 1 ranks" in output(program("messages.c"), "probes", LD_LIBRARY_PATH=LIBRARY.parent)


@pytest.mark.parametrize("preloaded", [True, False])
def test_the_mpi_transport_never_uses_it(preloaded: bool) -> None:
    """With PALS's variables and no size, `init` would ask any MPI on the search path."""
    variables = {"LD_LIBRARY_PATH": LIBRARY.parent, "LD_PRELOAD": LIBRARY if preloaded else ""}
    result = run(COMMAND.parents[1] / "tests/init_again", 1, PALS_RANKID=0, PALS_APID="job", PMI_RANK=0, **variables)
    assert "the job's size is unknown" in result.stderr


def test_installed(program: Programs, tmp_path: Path) -> None:
    output("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "first")
    command = (tmp_path / "first").rename(tmp_path / "moved") / "bin/colligo"
    assert "on 2 ranks" in output(command, "mpiexec", "-n", 2, program("messages.c"), "probes")


@pytest.mark.parametrize("opened_later", [False, True])
def test_a_program_for_open_mpi_is_refused(tmp_path: Path, opened_later: bool) -> None:
    source, binary = tmp_path / "hello.c", tmp_path / "hello"
    source.write_text("""#include <mpi.h>
        #include <stdio.h>
        int main(void) { MPI_Init(0, 0); MPI_Barrier(MPI_COMM_WORLD); puts("ran"); return MPI_Finalize(); }""")
    output("mpicc.openmpi", source, "-o", binary, *(["-shared", "-fPIC"] if opened_later else []))
    opener = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1]).main()"]
    result = run(*mpiexec(2, *(opener if opened_later else []), binary))
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert "built for Open MPI" in result.stderr
