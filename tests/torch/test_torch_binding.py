"""Which device becomes a rank's current one. Torch's own lazy start runs, over stand-ins for its driver calls."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch_ranks import run_ranks

import colligo
from colligo import _core

DEVICES = 4


@pytest.fixture
def machine(monkeypatch):
    """Four devices of `machine.kind`. As with a driver, each fork has a current device of its own."""
    state = SimpleNamespace(kind="cuda", current=None, started=False)

    def start():
        state.started = True

    def count(kind):
        start()
        return DEVICES * (kind == state.kind)

    def choose(index):
        state.current = index

    def choose_in_torch(index):
        torch.cuda.init()
        choose(index)

    monkeypatch.setattr(_core, "device_count", count)
    for module, name, setter in ((torch.cuda, "cuda", choose_in_torch), (torch.xpu, "xpu", choose)):
        monkeypatch.setattr(module, "_queued_calls", [])
        monkeypatch.setattr(module, "_lazy_seed_tracker", type(module._lazy_seed_tracker)())
        monkeypatch.setattr(module, "_is_in_bad_fork", lambda: False)
        monkeypatch.setattr(torch._C, f"_{name}_init", start, raising=False)
        monkeypatch.setattr(torch._C, f"_{name}_getDevice", lambda: state.current or 0, raising=False)
        monkeypatch.setattr(torch._C, f"_{name}_setDevice", setter, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: DEVICES, raising=False)
    monkeypatch.setattr(torch.cuda, "_cudart", object())
    monkeypatch.setattr(torch.xpu, "_is_compiled", lambda: True)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    state.cupy = SimpleNamespace(
        cuda=SimpleNamespace(
            Device=lambda index: SimpleNamespace(use=lambda: choose(index)),
            driver=SimpleNamespace(ctxGetCurrent=lambda: state.current is not None),
            runtime=SimpleNamespace(getDevice=lambda: state.current or 0),
        )
    )
    return state


def on_three(function):
    return colligo.launcher(3, device_type="cpu", timeout=120)(function)()


@pytest.mark.parametrize(("kind", "module"), [("cuda", torch.cuda), ("hip", torch.cuda), ("xpu", torch.xpu)], ids=str)
def test_torch_starts_on_the_local_device_and_no_sooner_than_it_would_have(machine, kind, module):
    def job():
        colligo.init()
        assert not machine.started
        return module.current_device()

    machine.kind = kind
    assert on_three(job) == [0, 1, 2]


@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize("when", ["before", "after"])
def test_the_programs_own_choice_stands(machine, when, index):
    def job():
        steps = [lambda: torch.cuda.set_device(index), colligo.init]
        for step in steps if when == "before" else reversed(steps):
            step()
        colligo.init()
        return torch.cuda.current_device()

    assert on_three(job) == [index] * 3


@pytest.mark.parametrize("started", [False, True])
def test_a_device_named_to_init_counts_and_later_defaults_do_not(machine, started):
    def job():
        if started:
            torch.cuda.set_device(3)
        colligo.init(device=2 - colligo.get_rank())
        colligo.init()
        return torch.cuda.current_device()

    assert on_three(job) == [2, 1, 0]


def test_a_job_on_the_cpu_binds_nothing(machine):
    assert on_three(torch.cuda.current_device) == [0, 0, 0]


def test_forked_ranks_do_not_inherit_a_binding(machine):
    def parent():
        colligo.init(device=3)
        return colligo.launcher(2, timeout=120)(torch.cuda.current_device)()

    assert colligo.launcher(1, device_type="cpu", timeout=120)(parent)() == [[0, 1]]


@pytest.mark.parametrize(
    ("kind", "chosen", "named", "expected"),
    [
        ("cuda", None, None, [0, 1, 2]),
        ("cuda", 0, None, [0, 0, 0]),
        ("cuda", 0, 3, [3, 3, 3]),
        ("hip", None, None, [0, 1, 2]),
        ("hip", 3, None, [3, 3, 3]),
        ("xpu", None, None, [None] * 3),
    ],
)
def test_cupy_is_bound_at_once(machine, kind, chosen, named, expected):
    def job():
        sys.modules["cupy"] = machine.cupy
        machine.current = chosen
        colligo.init(device=named)
        return machine.current

    machine.kind = kind
    assert on_three(job) == expected


def test_torch_keeps_a_device_that_another_library_chose_after_init(machine):
    def job():
        colligo.init()
        machine.cupy.cuda.Device(3).use()
        return torch.cuda.current_device()

    assert on_three(job) == [3, 3, 3]


@pytest.mark.parametrize("case", ["default", "device_id", "replacing"])
def test_torchs_default_group_binds_unless_the_script_has_decided_otherwise(machine, monkeypatch, case):
    def body(rank):
        dist.new_group([1, 2])
        assert not machine.started
        if case == "device_id":
            dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
        assert torch.cuda.current_device() == (rank if case == "default" else 0)

    if case == "replacing":
        monkeypatch.setenv("COLLIGO_REPLACE", "gloo")
    run_ranks(body, 3)
