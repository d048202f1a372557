"""Installs what a manylinux_2_28 wheel is built with, so that nothing in it comes from the host."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "colligo-wheel"
MACHINE = platform.machine()
SUBDIR = {"x86_64": "linux-64"}.get(MACHINE, f"linux-{MACHINE}")

COMPILER = [f"gxx_impl_{SUBDIR}=12", f"sysroot_{SUBDIR}=2.28"]
# Code from each of these ends up in the wheel.
LIBRARIES = ["fmt=9.1", "libhwy=1.1", "asio=1.22", "cli11=2.3", "nlohmann_json=3.11", "libopenssl-static=3"]
# These two are only read, and are installed apart and without their dependencies, which would conflict.
UCX = "ucx=1.13"
OLD_RUNTIME = "libstdcxx-ng=7.5"  # Its libstdc++ has exactly the symbols that manylinux_2_28 allows.


def run(*command: object, **variables: str) -> None:
    subprocess.run([str(word) for word in command], check=True, env=os.environ | variables)


def installed(folder: Path, fill: Callable[[Path], None], recipe: str = "") -> Path:
    """Has `fill` make the folder, unless it has succeeded before with the same `recipe`."""
    mark = folder / ".complete"
    if not mark.exists() or mark.read_text() != recipe:
        print(f"installing into {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        fill(folder)
        mark.write_text(recipe)
    return folder


def conda_create(prefix: Path, *arguments: str) -> None:
    channel = ["--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "--yes", "--quiet", *channel, "--prefix", prefix, *arguments)


@dataclass(frozen=True)
class Toolchain:
    home: Path

    @classmethod
    def install(cls, python: str) -> "Toolchain":
        """The toolchain for this version of Python. A change to this file or to pyproject.toml installs it again."""
        recipe = hashlib.sha256(Path(__file__).read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
        return cls(installed(CACHE / f"python{python}", lambda home: cls(home).create(python), recipe))

    @property
    def prefix(self) -> Path:
        return self.home / "main"

    @property
    def python(self) -> Path:
        return self.prefix / "bin/python"

    @property
    def pip(self) -> list[str]:
        return [str(self.python), "-m", "pip", "--disable-pip-version-check"]

    @property
    def notices(self) -> Path:
        """A folder for each library, with its licence."""
        return self.home / "notices"

    def environment(self) -> dict[str, str]:
        return {
            "PATH": f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "",
            "PKG_CONFIG_LIBDIR": str(self.prefix / "lib/pkgconfig"),
            "CXX": str(self.prefix / f"bin/{MACHINE}-conda-linux-gnu-g++"),
            "CXXFLAGS": "",
            # No binary exports what it takes from an archive, so its OpenSSL cannot be mixed with Python's or torch's.
            "LDFLAGS": f"-L{self.home / 'link'} -Wl,--exclude-libs,ALL",
        }

    def cmake_settings(self) -> dict[str, str]:
        return {
            "CMAKE_FIND_ROOT_PATH": f"{self.prefix};{self.home / 'ucx'}",
            **{f"CMAKE_FIND_ROOT_PATH_MODE_{kind}": "ONLY" for kind in ("INCLUDE", "LIBRARY", "PACKAGE")},
            "OPENSSL_USE_STATIC_LIBS": "ON",
        }

    def create(self, python: str) -> None:
        conda_create(self.prefix, f"python={python}", "pip>=25.1", *COMPILER, *LIBRARIES)
        conda_create(self.home / "ucx", "--no-deps", UCX)
        conda_create(self.home / "runtime", "--no-deps", OLD_RUNTIME)
        run(*self.pip, "install", "--quiet", "--group", f"{ROOT}/pyproject.toml:wheel", PIP_ROOT_USER_ACTION="ignore")
        self.set_up_linking()
        self.collect_notices()

    def set_up_linking(self) -> None:
        """Makes `-lstdc++` mean the old shared library, and then the new archive for whatever that one lacks.

        The compilers of the manylinux images link in the same way. A wholly static libstdc++ would give each binary its
        own record of the exceptions in flight, though they pass between the core, the plugins, the bindings and torch.
        """
        [gcc] = self.prefix.glob("lib/gcc/*/12.*")
        (self.home / "link").mkdir()
        script = f'GROUP("{self.home}/runtime/lib/libstdc++.so.6" "{gcc}/libstdc++.a")\n'
        (self.home / "link/libstdc++.so").write_text(script)
        # Conda's compiler would write its own folder into the search path of every binary.
        specs = (gcc / "specs").read_text().replace(f"-rpath {self.prefix}/lib", "")
        (gcc / "specs").unlink()  # It may be a hard link into micromamba's cache.
        (gcc / "specs").write_text(specs)

    def collect_notices(self) -> None:
        for prefix, package in [*((self.prefix, library) for library in LIBRARIES), (self.home / "ucx", UCX)]:
            name = package.partition("=")[0]
            [record] = prefix.glob(f"conda-meta/{name}-[0-9]*.json")
            unpacked = Path(json.loads(record.read_text())["extracted_package_dir"])
            shutil.copytree(unpacked / "info/licenses", self.notices / name.removeprefix("lib").removesuffix("-static"))
        shutil.copytree(self.prefix / "share/licenses/libstdc++", self.notices / "libstdc++")
        [packages] = self.prefix.glob("lib/python3.??/site-packages")
        [nanobind] = packages.glob("nanobind-*.dist-info/licenses")
        shutil.copytree(nanobind, self.notices / "nanobind")
        # Nanobind holds this hash table, whose licence is only in the comment that opens its header.
        header = (packages / "nanobind/ext/robin_map/include/tsl/robin_map.h").read_text()
        (self.notices / "robin_map").mkdir()
        (self.notices / "robin_map/LICENSE").write_text(header[: header.index("*/")] + "*/\n")
