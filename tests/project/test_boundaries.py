"""What each part of the code may see, and what the library shows."""

import re

from project_support import ROOT, run

LAYERS = re.search(r"foreach\(layer ([^)]*)\)", (ROOT / "src/CMakeLists.txt").read_text())[1].split()
PUBLIC_HEADERS = sorted(ROOT.glob("include/colligo/*.hpp"))


def layers_included(sources):
    """Each folder of src/ that one of the files includes from, with one such file."""
    include = re.compile(r'#include ["<][./]*([\w/]+)/[\w-]+\.hpp')
    includes = {name: file for file in sources for name in include.findall(file.read_text())}
    assert includes
    return {folder: file for folder, file in includes.items() if folder.split("/")[0] in [*LAYERS, "src"]}


def test_every_layer_has_a_place_in_the_order():
    source = ROOT / "src"
    assert {str(folder.relative_to(source)) for folder in source.rglob("*") if folder.is_dir()} == set(LAYERS)


def test_layers_include_only_those_before_them():
    for place, layer in enumerate(LAYERS):
        for included, file in layers_included((ROOT / "src" / layer).glob("*.[ch]pp")).items():
            assert included in LAYERS[: place + 1], file


def test_the_public_headers_the_bindings_and_the_examples_see_no_layer():
    for folder in ("include", "bindings", "examples"):
        assert layers_included((ROOT / folder).rglob("*.[ch]pp")) == {}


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
