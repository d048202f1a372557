"""Writes an sdist, and a manylinux_2_28 wheel that is built from it and checked by auditwheel."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

from wheel_toolchain import CACHE, MACHINE, ROOT, Toolchain, installed, run

OLDEST_TORCH = (2, 10, 0)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def torch_releases(toolchain: Toolchain) -> list[str]:
    """Each supported release that the package index has for the toolchain's Python."""
    listing = json.loads(subprocess.check_output([*toolchain.pip, "index", "versions", "--json", "torch"]))
    public = {version.partition("+")[0] for version in listing["versions"]}
    return [version for version in public if re.fullmatch(r"[\d.]+", version) and numbers(version) >= OLDEST_TORCH]


def unpack_torch(toolchain: Toolchain, version: str, to: Path) -> None:
    """Keeps the headers and licences of a release, in a folder with the name that the package will look for."""
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        run(
            *toolchain.pip, "download", "--quiet", "--no-deps", "--no-cache-dir", "--dest", scratch, f"torch=={version}"
        )
        [archive] = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(archive) as wheel:
            wanted = re.compile(r"torch/(include/|version\.py)|[^/]+\.dist-info/licenses/")
            wheel.extractall(scratch, [name for name in wheel.namelist() if wanted.match(name)])
        [commit] = re.findall(r"^git_version = '(\w+)'", Path(scratch, "torch/version.py").read_text(), re.MULTILINE)
        [licences] = Path(scratch).glob("*.dist-info/licenses")
        licences.rename(Path(scratch, "torch/licenses"))
        to.mkdir()
        Path(scratch, "torch").rename(to / f"{version}-{commit[:12]}")


def torch_folder(toolchain: Toolchain, version: str) -> Path:
    home = installed(CACHE / f"torch{version}", lambda to: unpack_torch(toolchain, version, to))
    [folder] = home.glob(f"{version}-*")
    return folder


def build(toolchain: Toolchain, torches: list[Path], scratch: Path, out: Path) -> None:
    notices = shutil.copytree(toolchain.notices, scratch / "notices")
    shutil.copytree(torches[-1] / "licenses", notices / "torch")  # They cover the pybind11 that it holds.
    settings = toolchain.cmake_settings() | {
        "COLLIGO_MANYLINUX": "ON",
        "COLLIGO_NOTICES": str(notices),
        "COLLIGO_TORCHES": ";".join(map(str, torches)),
    }
    # A build tree inside the unpacked sdist keeps paths relative, so ccache serves the next build.
    options = ["-Cbuild-dir=build", *(f"-Ccmake.define.{name}={value}" for name, value in settings.items())]
    built, checked = scratch / "built", scratch / "checked"
    environment = toolchain.environment()
    run(toolchain.python, "-m", "build", "--no-isolation", "--outdir", built, *options, ROOT, **environment)

    # The build has bundled all that is needed, so auditwheel only checks the symbols and sets the tag.
    policy = ["--plat", f"manylinux_2_28_{MACHINE}", "--only-plat", "--exclude=libtorch_cpu.so", "--exclude=libc10.so"]
    run(toolchain.python, "-m", "auditwheel", "repair", *policy, "-w", checked, *built.glob("*.whl"), **environment)
    [wheel] = checked.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        if copied := [name for name in archive.namelist() if name.startswith("colligo.libs/")]:
            sys.exit(f"auditwheel copied in libraries that have no licence notice: {' '.join(copied)}")
    out.mkdir(parents=True, exist_ok=True)
    for product in (*built.glob("*.tar.gz"), wheel):
        print(f"wrote {shutil.copy(product, out)}")


def python_version(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9][0-9]", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version from 3.10 on, such as 3.12")
    return text


def torch_version(text: str) -> str:
    if not re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", text) or numbers(text) < OLDEST_TORCH:
        raise argparse.ArgumentTypeError(f"{text!r} is not a release from 2.10.0 on, such as 2.14.1")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    parser.add_argument(
        "--python", type=python_version, default=sysconfig.get_python_version(), help="its version (%(default)s)"
    )
    parser.add_argument(
        "--torch", type=torch_version, nargs="+", help="the releases that get an adapter (all from 2.10.0 on)"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="where the two files go (dist)")
    options = parser.parse_args()
    if shutil.which("micromamba") is None:
        parser.error("micromamba is needed to install the compiler, and is not on the PATH")
    try:
        toolchain = Toolchain.install(options.python)
        releases = sorted(set(options.torch or torch_releases(toolchain)), key=numbers)
        if not releases:
            sys.exit(f"./dev wheel: the package index has no torch from 2.10.0 on for Python {options.python}")
        torches = [torch_folder(toolchain, release) for release in releases]
        with tempfile.TemporaryDirectory(prefix="colligo-wheel-") as scratch:
            build(toolchain, torches, Path(scratch), options.out)
    except subprocess.CalledProcessError as error:
        sys.exit(f"./dev wheel: status {error.returncode} from {' '.join(error.cmd)}")


if __name__ == "__main__":
    main()
