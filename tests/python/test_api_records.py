"""Records whose bytes are not what their fields' names and types suggest."""

import numpy as np
import pytest

import colligo


@pytest.fixture
def alone():
    group = colligo.init(device_type="cpu")
    yield group
    group.shutdown()


@pytest.mark.parametrize("step", [1, 2])
def test_a_view_of_some_fields_may_be_read_but_not_written(alone, step):
    records = np.array([(i, 10 + i, 20 + i) for i in range(4)], [("x", "f4"), ("y", "f4"), ("z", "f4")])
    view = records[["x", "z"]][::step]
    alone.send(view, 0)
    with pytest.raises(colligo.InvalidArgument, match="some of a record's fields"):
        alone.recv(view, 0)
    alone.recv(copy := np.zeros(len(view), view.dtype), 0)
    assert copy["z"].tolist() == list(range(20, 24, step))


def test_fields_at_other_offsets_do_not_match(alone):
    aligned = np.dtype([("a", "i1"), ("b", "i4")], align=True)
    packed = np.dtype({"names": ["a", "b"], "formats": ["i1", "i4"], "offsets": [0, 1], "itemsize": 8})
    alone.send(np.array([(1, 2), (3, 4)], aligned), 0)
    with pytest.raises(colligo.InvalidArgument, match="unaligned"):
        alone.recv(np.zeros(2, packed), 0)
    alone.recv(copy := np.zeros(2, aligned), 0)
    assert copy.tolist() == [(1, 2), (3, 4)]
