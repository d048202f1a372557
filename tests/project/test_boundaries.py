"""What each part of the code may see, and what the library shows."""

import re

from project_support import ROOT, run

ROOMS = re.search(r"foreach\(room ([^)]*)\)", (ROOT / "src/CMakeLists.txt").read_text())[1].split()
PUBLIC_HEADERS = sorted(ROOT.glob("include/colligo/*.hpp"))


def rooms_included(folder):
    """Each room that a file under the folder includes from, with one such file."""
    sources = list(folder.rglob("*.[ch]pp"))
    assert sources, folder
    include = re.compile(r'#include ["<][./]*(\w+)/.*\.hpp')
    includes = {name: file for file in sources for name in include.findall(file.read_text())}
    return {room: file for room, file in includes.items() if room in [*ROOMS, "src"]}


def test_every_room_has_a_place_in_the_order():
    assert {folder.name for folder in ROOT.glob("src/*") if folder.is_dir()} == set(ROOMS)


def test_rooms_include_only_those_before_them():
    for place, room in enumerate(ROOMS):
        for included, file in rooms_included(ROOT / "src" / room).items():
            assert included in ROOMS[: place + 1], file


def test_the_public_headers_the_bindings_and_the_examples_see_no_room():
    for folder in ("include", "bindings", "examples"):
        assert rooms_included(ROOT / folder) == {}


def test_the_public_headers_need_only_the_standard_library():
    for header in PUBLIC_HEADERS:
        foreign = re.findall(r'#include ["<](?!colligo/)(.*[./].*)[">]', header.read_text())
        assert foreign == [] or header.name == "torch.hpp", header


def test_the_library_exports_the_public_api_and_nothing_else():
    declared = set()
    for header in PUBLIC_HEADERS:
        declared.update(re.findall(r"^class COLLIGO_API (\w+)", header.read_text(), re.M))
        declared.update(re.findall(r"^COLLIGO_API .*?(\w+)\(", header.read_text(), re.M))
    table = run("nm", "--dynamic", "--defined-only", "--demangle", ROOT / "build/lib/libcolligo.so")
    symbols = [line.split(maxsplit=2)[2] for line in table.splitlines()]
    exported = {re.sub(r"^(?:[a-z ]+ for )?colligo::(\w+).*", r"\1", symbol) for symbol in symbols}
    assert exported == declared
