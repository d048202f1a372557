"""Torch's ways to synchronize a device reach the adapter. What it then waits for is tested from C++ and on a GPU."""

import contextlib

import pytest
import torch

from colligo.torch import _synchronize


@pytest.mark.parametrize("module", [torch.cuda, torch.xpu, torch.accelerator], ids=lambda module: module.__name__)
def test_each_public_function_goes_through_the_adapter_with_its_device(monkeypatch, module):
    steps = []
    for name, current_device in _synchronize._FUNCTIONS.items():
        monkeypatch.setattr(torch._C, name, lambda *_: steps.append("the device"), raising=False)
        monkeypatch.setattr(torch._C, current_device, lambda: 3, raising=False)
    for stand_in in (torch.cuda, torch.xpu):
        monkeypatch.setattr(stand_in, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.xpu, "_get_device_index", lambda device, optional: -1)
    synchronize = module.synchronize  # As a script that has imported it by name.

    _synchronize.extend(lambda device, of_device: (steps.append(device), of_device()))
    synchronize()
    assert steps == [3, "the device"]


def test_the_adapter_has_extended_torch_and_passes_on_its_errors(adapter):
    assert hasattr(torch._C._accelerator_synchronizeDevice, "__wrapped__")
    with pytest.raises(ZeroDivisionError):
        adapter.synchronize(0, lambda: 1 / 0)
