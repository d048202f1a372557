"""What version 0.1.0 stored, in the folder v1, is still read whole and written alike."""

import json
import re
import shutil
from pathlib import Path

from observed import colligo, held
from waiting import eventually

from colligo import file_store

SAMPLES = Path(__file__).with_name("v1")


def fields(value, path=""):
    """The path and the type of each value in a JSON document."""
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    return {(path, type(value))}


def test_a_trace(tmp_path):
    folder = shutil.copytree(SAMPLES / "trace", tmp_path / "trace")
    result = colligo("trace", folder)
    assert (result.returncode, result.stderr) == (0, "")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    calls = sorted(event["name"] for event in events if event["ph"] == "X" and "args" in event)
    collectives = ["forming", "all_reduce int32[5] sum", "barrier"]
    assert calls == sorted([*collectives, *collectives, "recv int32[3] from 1, tag 9", "send int32[3] to 0, tag 9"])
    assert re.search(r"made the others wait:\n +rank 1 +2.5 s", result.stdout)


def test_a_file_store(tmp_path):
    store = file_store(shutil.copy(SAMPLES / "file_store", tmp_path))
    assert [store.get(key) for key in ("text", "bytes", "empty")] == [b"second", b"\x00\xff\n", b""]
    assert store.add("count", 1) == 43


def test_the_json_of_status_keeps_every_field(tmp_path):
    sample = json.loads((SAMPLES / "status.json").read_text())
    with held(tmp_path, "sum:5 recv:1:9", "sum:5 gate send:0:9") as pids:

        def has_them():
            today = json.loads(colligo("status", "--json", pids[1]).stdout)
            return today["version"] == sample["version"] and fields(today) >= fields(sample)

        eventually(has_them)
