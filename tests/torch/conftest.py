"""The pytest process is the warm parent: it imports torch and loads the adapter once, and every rank is its fork."""

import os

import pytest

# Or asking whether there is a GPU would start CUDA, which a fork cannot use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

pytest.register_assert_rewrite("collective_suite", "training")


@pytest.fixture(scope="session", autouse=True)
def adapter():
    import torch

    from colligo.torch import _backend

    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    # These import hundreds of modules on first use, which every rank would otherwise do for itself.
    torch.testing.assert_close(torch.ones(1), torch.ones(1))
    torch.optim.SGD([torch.ones(1)])
    return _backend.adapter()
