import contextlib
import os
import shutil

import pytest
from namespaces import PATIENCE, Network
from sites import serve_ssh


@pytest.fixture(scope="session")
def require(unavailable):
    """Skips a test unless all of these programs are installed."""

    def check(*programs):
        for program in programs:
            if shutil.which(program) is None:
                unavailable(f"{program} is not installed")

    return check


@pytest.fixture(scope="session")
def make_network(require, unavailable, tmp_path_factory):
    """For fixtures that outlast a test: `with make_network() as network`."""
    if os.geteuid() != 0:
        unavailable("network namespaces need root")
    require("ip", "unshare", "nsenter", "setpriv")
    return lambda: contextlib.closing(Network(tmp_path_factory.mktemp("hosts")))


@pytest.fixture
def network(make_network):
    """A network with no hosts yet. Whatever still runs on them is killed after the test."""
    with make_network() as made:
        yield made


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """A job that cannot meet says why before the test gives up on it."""
    monkeypatch.setenv("COLLIGO_TIMEOUT", str(PATIENCE * 3 // 4))


@pytest.fixture
def ssh_hosts(network, require):
    """Three hosts that can log in to each other."""
    require("ssh", "ssh-keygen", "/usr/sbin/sshd")
    serve_ssh(network.first(3))
    return network.hosts
