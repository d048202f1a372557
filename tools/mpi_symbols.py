"""Prints bindings/mpi/symbols.inc, the table of MPICH's functions, from the prototypes in its headers.

usage: mpi_symbols.py HEADER...    the mpi.h and mpi_proto.h of each version to serve, the newest last
"""

import re
import sys
from pathlib import Path

HEAD = """\
// Every function of MPICH's library, written by tools/mpi_symbols.py. Those that the implementation does not define
// raise MPI_ERR_UNSUPPORTED_OPERATION. Each row has a name, the number of parameters, and a letter for each of those:
// c for a communicator, i for any other int, and w for a pointer or a 64-bit integer."""

# What MPICH's Fortran and C++ libraries call besides, which no installed header declares.
INTERNAL = {
    "MPII_Comm_get_attr": "ciwwi",
    "MPII_Comm_set_attr": "ciwi",
    "MPII_Errhandler_set_cxx": "iw",
    "MPII_Grequest_set_lang_f77": "i",
    "MPII_Keyval_set_proxy": "iww",
    "MPII_Op_set_cxx": "iw",
    "MPII_Type_get_attr": "iiwwi",
    "MPII_Type_set_attr": "iiwi",
    "MPII_Win_get_attr": "iiwwi",
    "MPII_Win_set_attr": "iiwi",
    "MPIR_Dup_fn": "iiwwww",
}

WORDS = re.compile(r"[*\[]|\b(MPI_(Aint|Count|Offset|File)|MPIX_Async_thing|double)\b|\bMPI_T_\w*(handle|session)\b")
WORDS_OF_TOOLS = re.compile(r"\bMPI_T_(enum|event_instance|event_registration|\w+_function)\b")


def letter(parameter: str) -> str:
    if WORDS.search(parameter) or WORDS_OF_TOOLS.search(parameter):
        return "w"
    return "c" if re.search(r"\bMPI_Comm\b", parameter) else "i"


def functions(header: str) -> dict[str, str]:
    """The letters of each function's parameters. MPI_Wtime and MPI_Wtick, which return a double, are left out."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    prototypes = re.findall(r"^(?:int|MPI_\w+|void \*) (MPIX?_\w+)\(([^)]*)\)", code, re.MULTILINE)
    return {
        name: "".join(letter(one) for one in parameters.split(",") if one.strip() not in ("void", "..."))
        for name, parameters in prototypes
        if not name.isupper()  # A macro for an internal name.
    }


def main() -> None:
    public: dict[str, str] = {}
    for path in sys.argv[1:]:
        public |= functions(Path(path).read_text())
    print(HEAD)
    for macro, table in (("PUBLIC", public), ("INTERNAL", INTERNAL)):
        for name, letters in sorted(table.items()):
            print(f'{macro}({name}, {len(letters)}, "{letters}")')


if __name__ == "__main__":
    main()
