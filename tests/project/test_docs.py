"""The README and docs/ stay true: their programs run, their links lead somewhere, and they list every setting."""

import re
import sys

import pytest
from project_support import COMPILER, ROOT, run

DOCS = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(language):
    return [
        pytest.param(code, id=f"{name_of(page)}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S), 1)
    ]


@pytest.mark.parametrize("code", blocks("cpp"))
def test_cpp_block(code, colligo_command, tmp_path):
    (tmp_path / "block.cpp").write_text(code)
    library = ROOT / "build/lib"
    run(*COMPILER, f"-I{ROOT}/include", "block.cpp", f"-L{library}", "-lcolligo", "-o", "block", cwd=tmp_path)
    run(colligo_command, "run", "-n", 2, "./block", cwd=tmp_path, LD_LIBRARY_PATH=library, COLLIGO_TIMEOUT=120)


@pytest.mark.parametrize("code", blocks("python"))
def test_python_block(code, colligo_command, tmp_path):
    (tmp_path / "block.py").write_text(code)
    run(colligo_command, "run", "-n", 2, sys.executable, "block.py", cwd=tmp_path, COLLIGO_TIMEOUT=120)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((docs/[\w/-]+\.md)\)", (ROOT / "README.md").read_text())
    assert set(listed) == set(map(name_of, DOCS))


def test_the_table_of_settings_is_whole():
    defined = re.findall(r'"(COLLIGO_\w+)"', (ROOT / "src/util/settings.hpp").read_text())
    listed = re.findall(r"^\| `(COLLIGO_\w+)` \|", (ROOT / "docs/reference/settings.md").read_text(), re.M)
    assert set(listed) == set(defined) != set()
