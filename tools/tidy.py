"""Runs clang-tidy on the named C++ files, or on all of them, and remembers those that passed.

Each file is checked alone, not in its unity file. Some checks look only at the main file, and a missing include shows.
With `--install`, it only installs the Debian packages that it needs.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
PASSED = CACHE / "colligo-tidy"
CLANG_TIDY = "clang-tidy-22"  # Older ones also search the system's headers, which takes three times as long.
PACKAGES = [CLANG_TIDY, "libclang-rt-22-dev"]  # The second has the sanitizers' headers.


def run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")


def sources_in(file: Path) -> list[Path]:
    """The files that a unity file includes, or else the file itself."""
    if file.parent.name != "Unity":
        return [file]
    return [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]


def flags_in_build() -> dict[Path, list[str]]:
    """Each command, less the compiler at its start and `-o OBJECT -c SOURCE` at its end."""
    entries = json.loads((ROOT / "build/compile_commands.json").read_text())
    return {
        source.resolve(): shlex.split(entry["command"])[1:-4]
        for entry in entries
        for source in sources_in(Path(entry["file"]))
    }


def flags_outside_build() -> list[str]:
    """For what is compiled elsewhere, against torch, an MPI or a device's toolkit."""
    packages = Path(sysconfig.get_path("platlib"))
    torch = packages / "torch/include"
    foreign = [
        *(torch, torch / "torch/csrc/api/include", sysconfig.get_path("include")),
        packages / "triton/backends/amd/include",  # HIP's headers.
        *Path("/usr/include").glob("*/mpich"),
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"),
        *sorted(CACHE.glob("colligo-devices/*/include")),
    ]
    own = [ROOT / folder for folder in ("include", "src", "cli", "plugins", "tests")]
    flags = ["-std=c++20", "-DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING"]
    return [*flags, *(f"-I{folder}" for folder in own), *(f"-isystem{folder}" for folder in foreign)]


@functools.cache
def digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def check(source: Path, flags: list[str], checker: str) -> bool:
    name = source.relative_to(ROOT)
    rule = run("c++", "-M", *flags, str(source))
    if "No such file or directory" in rule.stderr:
        print(f"skipped: {name}: {rule.stderr.partition('error: ')[2].splitlines()[0]}", flush=True)
        return True
    files = shlex.split(rule.stdout.replace("\\\n", ""))[1:] or [str(source)]
    # The files say which headers were found, so a folder that a later suite installs does not undo the other results.
    options = [flag for flag in flags if not flag.startswith("-isystem")]
    inputs = "\0".join([checker, *options, *map(digest, files)]).replace(str(ROOT), "")  # For any checkout to reuse.
    stamp = PASSED / hashlib.sha256(inputs.encode()).hexdigest()
    if stamp.exists():
        return True
    result = run(CLANG_TIDY, "--quiet", "--experimental-custom-checks", str(source), "--", *flags)
    if result.returncode == 0:
        stamp.touch()
    else:
        print(f"clang-tidy {name}\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode == 0


def main() -> int:
    if sys.argv[1:] == ["--install"]:
        return subprocess.call([ROOT / "tools/install-debian", *PACKAGES])
    names = sys.argv[1:] or run("git", "ls-files", "-co", "--exclude-standard", "*.cpp").stdout.splitlines()
    sources = [(ROOT / name).resolve() for name in names]
    known, outside = flags_in_build(), flags_outside_build()
    known[ROOT / "bench/ucc_bench.cpp"] = [*outside, f"-idirafter{CACHE / 'colligo-peers/openmpi/include'}"]
    known[ROOT / "tests/arm/fmt.cpp"] = ["-std=c++20"]  # The system's fmt, not the one in torch.
    checker = run(CLANG_TIDY, "--dump-config").stdout + run(CLANG_TIDY, "--version").stdout
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(lambda file: check(file, known.get(file, outside), checker), sources)).count(False)
    print(f"clang-tidy: findings in {failures} of {len(sources)} files")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
