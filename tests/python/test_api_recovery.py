"""Going on without a rank, and taking in its replacement."""

import os
import signal

import numpy as np
import pytest
from api_support import PATIENCE, on_ranks, outcomes, run_script

import colligo


def gathered(group, label):
    group.all_gather(labels := np.empty(group.size, int), np.array([label]))
    return labels.tolist()


def join(rank, size, folder):
    return colligo.init(rank=rank, size=size, store=colligo.file_store(folder / "store"), timeout=PATIENCE)


@pytest.mark.parametrize("victim", [0, 2])
def test_the_survivors_of_a_kill_get_one_group(tmp_path, victim):
    def rank_main(rank):
        world = join(rank, 4, tmp_path)
        for _ in range(3):
            world.barrier()
        if rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(colligo.PeerLost) as caught:
            world.barrier()
        assert (type(caught.value), world.completed_calls) == (colligo.PeerLost, [])
        rest = world.shrink()
        assert (world.size, rest.newcomers, rest.regrow()) == (4, [], None)
        return rest.rank, rest.members, rest.completed_calls, gathered(rest, 10 * rank)

    results = outcomes(4, rank_main)
    assert results.pop(victim) == -signal.SIGKILL
    left = [rank for rank in range(4) if rank != victim]
    assert results == [(rank, left, [3] * 3, [10 * member for member in left]) for rank in range(3)]


def test_a_frozen_rank_is_unresponsive_and_is_refused_when_it_wakes(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLIGO_HOST_TIMEOUT", "2")

    def rank_main(rank):
        world = join(rank, 3, tmp_path)
        pids = gathered(world, os.getpid())
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            world.shrink()
        with pytest.raises(colligo.Unresponsive) as caught:
            world.barrier()
        assert isinstance(caught.value, colligo.PeerLost)
        labels = gathered(world.shrink(), rank)
        os.kill(pids[1], signal.SIGCONT)
        return caught.value.culprits, labels

    first, woken, last = outcomes(3, rank_main)
    assert first == last == ([1], [0, 2])
    assert type(woken) is colligo.Aborted


def test_regrow_refuses_a_bad_patience_and_the_group_lives_on():
    def rank_main(world):
        with pytest.raises(TypeError, match="patience"):
            world.regrow("long")
        with pytest.raises(ValueError, match="patience"):
            world.regrow(-1)
        return gathered(world, world.rank)

    assert on_ranks(2, rank_main) == [[0, 1]] * 2


SCRIPT = """
    import array, os, signal
    import colligo
    from colligo import WORLD

    def report(stage):
        total = array.array("i", [10 ** WORLD.members[WORLD.rank]])
        colligo.new_group(range(colligo.get_world_size())).all_reduce(total)
        print(stage, colligo.get_rank(), colligo.get_world_size(), WORLD.newcomers, total[0], flush=True)

    colligo.init_process_group(device_type="cpu", timeout=50)
    if not WORLD.newcomers:
        colligo.group_barrier()
        if WORLD.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            colligo.group_barrier()
        except colligo.PeerLost:
            assert WORLD.shrink() is WORLD
        report("shrunk")
        assert WORLD.regrow(50) is WORLD
    report("whole")
"""


def test_world_follows_a_shrink_and_a_regrow_under_the_launcher():
    result = run_script(3, SCRIPT, options=["--on-failure", "restart"])
    assert result.returncode == 0, result.stderr
    shrunk = [f"shrunk {rank} 2 [] 110" for rank in range(2)]
    assert sorted(result.stdout.splitlines()) == shrunk + [f"whole {rank} 3 [0] 111" for rank in range(3)]
