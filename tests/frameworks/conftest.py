"""The frameworks' own environment, and a host for them with loopback alone, because some of them call home."""

import hashlib
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent / "scripts"))
sys.path.append(str(Path(__file__).parents[1] / "hosts"))
from namespaces import Namespace

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


@pytest.fixture(scope="session")
def environment() -> Path:
    """A virtual environment with the frameworks. It sees this one's packages, and so shares its torch and Colligo."""
    shared = sysconfig.get_path("purelib")
    torch = f"torch=={metadata.version('torch')}"
    digest = hashlib.sha256(f"{REQUIREMENTS.read_text()} {shared} {torch}".encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "colligo-frameworks" / digest
    if not (folder / "installed").exists():
        venv.create(folder, clear=True, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        (packages / "shared.pth").write_text(f"import site; site.addsitedir({shared!r})\n")
        install = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, "--requirement", REQUIREMENTS, torch], check=True)
        (folder / "installed").touch()
    return folder


@pytest.fixture
def isolated(tmp_path):
    host = Namespace(tmp_path / "host")
    try:
        host.shell("""
            hostname localhost
            mount --bind /dev/null /etc/resolv.conf
            mount -t tmpfs tmpfs /dev/shm
            ip link set dev lo up""")
        yield host
    finally:
        host.close()
