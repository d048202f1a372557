"""The library's stores from Python, and Python's from the library."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from api_support import PATIENCE, on_ranks, outcomes

import colligo


class DictStore(colligo.Store):
    def __init__(self):
        self.values = {}
        self.changed = threading.Condition()

    def set(self, key, value, timeout):
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()

    def get(self, key, timeout):
        if not self.wait(key, timeout):
            raise TimeoutError(key)
        return self.values[key]

    def add(self, key, amount, timeout):
        with self.changed:
            total = int(self.values.get(key, 0)) + amount
            self.set(key, b"%d" % total, timeout)
            return total

    def wait(self, key, timeout):
        with self.changed:
            return self.changed.wait_for(lambda: key in self.values, timeout)


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_what_one_end_sets_the_other_gets(kind, tmp_path):
    if kind == "tcp":
        near = colligo.tcp_store(serve=True, token="secret")
        port = int(near.address.rpartition(":")[2])
        with pytest.raises(ValueError, match="token"):
            colligo.tcp_store(port=port, token="another")
        far = colligo.tcp_store(port=port, token="secret")
    else:
        near, far = colligo.file_store(tmp_path / "é store"), colligo.file_store(str(tmp_path / "é store"))
    near.set("binary", bytes(range(256)))
    near.set("é", "ü")
    assert (far.get("binary"), far.get("é")) == (bytes(range(256)), "ü".encode())
    assert (near.add("n", 2**40), far.add("n", -1), near.get("n")) == (2**40, 2**40 - 1, b"1099511627775")
    assert (far.wait("n"), far.wait("missing", 0.01)) == (True, False)
    with pytest.raises(colligo.Timeout, match="missing"):
        far.get("missing", 0.01)
    for wrong in (lambda: far.set("n", 1), lambda: far.get(None), lambda: far.add("n", 0.5)):
        with pytest.raises(TypeError):
            wrong()


def test_the_jobs_store_is_at_its_address():
    def rank_main(world):
        colligo.get_store().set(f"rank {world.rank}", str(world.rank))
        return colligo.tcp_store(*colligo.get_store_addr()).get(f"rank {1 - world.rank}")

    assert on_ranks(2, rank_main) == [b"1", b"0"]


def test_ranks_meet_through_a_store_written_in_python():
    def process_main(_):
        store = DictStore()

        def rank_main(rank):
            world = colligo.init(rank=rank, size=3, store=store, timeout=PATIENCE)
            data = np.array([10**rank])
            world.subgroup([2, 1, 0]).all_reduce(data)
            return world.store is store, data[0]

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(rank_main, range(3)))

    assert outcomes(1, process_main) == [[(True, 111)] * 3]


def test_a_python_stores_exception_comes_out_of_init():
    class Broken(DictStore):
        def set(self, key, value, timeout):
            raise ConnectionResetError("the service is down")

    with pytest.raises(ConnectionResetError, match="the service is down"):
        colligo.init(rank=0, size=2, store=Broken(), timeout=PATIENCE)


def test_a_rank_missing_from_a_python_store_is_named():
    with pytest.raises(colligo.Timeout) as caught:
        colligo.init(rank=0, size=2, store=DictStore(), timeout=0.1)
    assert caught.value.culprits == [1]


def test_a_store_must_be_a_store():
    with pytest.raises(TypeError, match="store must be"):
        colligo.init(store={})
