"""`init_process_group` and the functions around it."""

import inspect
import random
import socket
import subprocess
import sys

import numpy as np
import pytest
from api_support import on_ranks, outcomes

import colligo
from colligo import WORLD, _core, _override


def test_before_init_a_process_is_alone():
    assert (colligo.is_distributed(), colligo.get_rank(), colligo.get_world_size()) == (False, 0, 1)
    assert (WORLD.rank, WORLD.size, WORLD.key, WORLD.is_single_machine) == (0, 1, "0", True)
    assert colligo.get_backend() == "auto"
    colligo.group_barrier()
    for call in (
        colligo.get_store,
        colligo.get_store_addr,
        lambda: colligo.new_group([0]),
        lambda: WORLD.all_reduce(np.zeros(1)),
    ):
        with pytest.raises(colligo.Error, match="init_process_group"):
            call()


def test_ranks_meet_at_an_address_once_and_again_after_shutdown():
    with socket.socket() as holder:  # Keeps the port from others, and lets rank 0 listen on it.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]

        def rank_main(rank):
            states = random.getstate(), np.random.get_state()[1].tolist()
            seen = []
            for backend in ("auto", "shm"):
                colligo.init_process_group("127.0.0.1", port, 2, np.int64(rank), rank, backend, "cpu")
                with pytest.raises(RuntimeError, match="already"):
                    colligo.init_process_group()
                colligo.get_store().set(f"from {rank}", backend)
                seen.append((colligo.get_rank(), colligo.get_world_size(), colligo.get_backend(), WORLD.device))
                seen.append((colligo.get_store().get(f"from {1 - rank}"), colligo.get_store_addr()))
                colligo.group_barrier()
                WORLD.shutdown()
                assert not colligo.is_distributed()
            assert states == (random.getstate(), np.random.get_state()[1].tolist())
            return seen

        address = ("127.0.0.1", port)
        assert outcomes(2, rank_main) == [
            [(rank, 2, "auto", "cpu"), (b"auto", address), (rank, 2, "shm", "cpu"), (b"shm", address)]
            for rank in range(2)
        ]


def test_without_a_launcher_init_makes_a_world_of_one():
    def rank_main(_):
        colligo.init_process_group()
        out = np.zeros(2)
        WORLD.all_reduce(np.array([1.0, 2.0]), out=out)
        return colligo.is_distributed(), WORLD.size, out.tolist(), colligo.get_store_addr()

    assert outcomes(1, rank_main) == [(True, 1, [1, 2], None)]


@pytest.mark.parametrize(
    ("error", "options"),
    [
        *((TypeError, {name: "1"}) for name in ("port", "world_size", "rank", "device", "timeout")),
        *((TypeError, {name: 1}) for name in ("master_ip", "backend", "device_type")),
        (TypeError, {"rank": True}),
        (TypeError, {"port": 80.0}),
        (TypeError, {"backend": None}),
        (ValueError, {"master_ip": ""}),
        (ValueError, {"port": 0}),
        (ValueError, {"port": 65536}),
        (ValueError, {"world_size": 0}),
        (ValueError, {"world_size": 2**40}),
        (ValueError, {"rank": -1}),
        (ValueError, {"rank": 2, "world_size": 2}),
        (ValueError, {"device": -1}),
        (ValueError, {"backend": "gloo"}),
        (ValueError, {"device_type": "tpu"}),
        (ValueError, {"timeout": 0}),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named_and_initialises_nothing(error, options):
    with pytest.raises(error, match=next(iter(options))) as caught:
        colligo.init_process_group(**options)
    assert isinstance(caught.value, TypeError) == (error is TypeError)
    assert not colligo.is_distributed()


@pytest.mark.parametrize(
    ("present", "options", "expected"),
    [
        ({}, {}, ["cpu"] * 3),
        ({}, {"device": 5}, ["cpu"] * 3),
        ({"cuda": 2, "xpu": 4}, {}, ["cuda:0", "cuda:1", "cuda:0"]),
        ({"xpu": 12}, {}, ["xpu:0", "xpu:1", "xpu:2"]),
        ({"cuda": 1, "hip": 2}, {"device_type": "rocm", "device": 1}, ["hip:1"] * 3),
        ({"cuda": 2}, {"device_type": "cpu"}, ["cpu"] * 3),
    ],
)
def test_each_rank_binds_to_its_local_device(monkeypatch, present, options, expected):
    monkeypatch.setattr(_core, "device_count", lambda kind: present.get(kind, 0))
    assert on_ranks(3, lambda _: colligo.init(**options).subgroup([colligo.get_rank()]).device) == expected


@pytest.mark.parametrize(("options", "words"), [({"device": 2}, "no device 2"), ({"device_type": "hip"}, "no driver")])
def test_a_device_that_is_not_there_is_refused(monkeypatch, options, words):
    monkeypatch.setattr(_core, "device_count", lambda kind: 2 * (kind == "cuda"))
    with pytest.raises(ValueError, match=words):
        colligo.init_process_group(**options)


def test_only_members_make_a_group_and_the_first_is_its_root():
    def rank_main(world):
        if world.rank == 1:
            for error, ranks in [(ValueError, [0, 2]), (ValueError, [1, 1]), (ValueError, [1, 4]), (TypeError, ["1"])]:
                with pytest.raises(error):
                    colligo.new_group(ranks)
            with pytest.raises(TypeError):
                colligo.group_barrier([1])
            return None
        group = colligo.new_group([3, 0, 2])
        data = np.array([world.rank + 10])
        group.broadcast(data)
        colligo.group_barrier(group)
        return group.rank, group.size, group.key, group.is_single_machine, group.local_rank, data[0]

    expected = [(1, 3, "3,0,2", True, 0, 13), None, (2, 3, "3,0,2", True, 2, 13), (0, 3, "3,0,2", True, 3, 13)]
    assert on_ranks(4, rank_main) == expected


def test_split_orders_by_key():
    def rank_main(world):
        group = world.split([0, None, 0, 7][world.rank], -world.rank)
        return group and group.members

    assert on_ranks(4, rank_main) == [[2, 0], None, [2, 0], [3]]


def test_override_backend_nests_and_restores_after_an_exception():
    def rank_main(world):
        announced = []
        _override.subscribe(announced.append)
        data = np.array([world.rank + 1])
        with colligo.override_backend("shm"):
            with pytest.raises(KeyError), colligo.override_backend("auto"):
                assert colligo.get_backend() == "auto"
                raise KeyError
            assert colligo.get_backend() == "shm"
            world.all_reduce(data)
        return colligo.get_backend(), announced, data[0]

    assert on_ranks(2, rank_main) == [("auto", [None, "shm", "auto", "shm", None], 3)] * 2


def test_an_unknown_backend_lists_the_available_ones():
    available = colligo.available_backends()
    assert available[:2] == ["auto", "shm"]
    for name in {"smoke signals", "nccl", "rccl", "ccl"} - set(available):
        with pytest.raises(ValueError, match=".*".join(available)):
            colligo.override_backend(name)
    with pytest.raises(TypeError):
        colligo.override_backend(None)


def test_the_import_loads_nothing_heavy():
    script = "import colligo, sys; print({'torch', 'numpy', 'multiprocessing'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_everything_public_is_documented():
    public = [getattr(colligo, name) for name in colligo.__all__ if callable(getattr(colligo, name))]
    for kind in (colligo.Group, colligo.Work, colligo.Store, colligo.Reduction):
        public += [getattr(kind, name) for name in vars(kind) if not name.startswith("_")]
    assert [item for item in public if not inspect.getdoc(item)] == []
