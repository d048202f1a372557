"""Ways to run ranks, and arrays that are not NumPy's."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import textwrap
from typing import Any

import colligo

PATIENCE = 60  # Seconds after which a test gives up on what should take milliseconds.


def on_ranks(size, function, *args):
    """The results of `function(world, *args)` in forked processes."""
    return colligo.launcher(size, device_type="cpu", timeout=PATIENCE)(lambda: function(colligo.WORLD, *args))()


def outcomes(size, function):
    """Runs `function(rank)` in forked processes that may fail or die. Returns each result, exception or status."""

    def main(rank, pipe):
        try:
            pipe.send(function(rank))
        except BaseException as error:
            pipe.send(error)

    context = multiprocessing.get_context("fork")
    ranks = []
    try:
        for rank in range(size):
            near, far = context.Pipe()
            with far:
                ranks.append((context.Process(target=main, args=(rank, far)), near))
                ranks[-1][0].start()
        results = []
        for process, pipe in ranks:
            assert pipe.poll(PATIENCE), "a rank hangs"
            try:
                results.append(pipe.recv())
            except EOFError:
                process.join()
                results.append(process.exitcode)
        return results
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()


def run_script(size, source, *args, options=()):
    """Runs `source` in fresh interpreters under `python -m colligo run`."""
    command = [sys.executable, "-m", "colligo", "run", "-n", str(size), *options, "--"]
    script = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    return subprocess.run(command + script, capture_output=True, text=True, timeout=PATIENCE)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_VersionedTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLPackOnly:
    """A NumPy array without the buffer protocol. `fields` replace those of the tensor that it exports."""

    def __init__(self, array, **fields):
        self.array = array
        self.fields = fields
        self.streams = []

    def __dlpack_device__(self):
        return self.fields.get("device_type", 1), 0

    def __dlpack__(self, *, stream=None, **options):
        self.streams.append(stream)
        capsule = self.array.__dlpack__(**options)
        tensor = _capsule_pointer(capsule, b"dltensor_versioned").contents
        tensor.data -= self.fields.get("byte_offset", 0)
        for name, value in self.fields.items():
            setattr(tensor, name, value)
        return capsule


class _BufferHead(ctypes.Structure):
    _fields_ = (
        ("buf", ctypes.c_void_p),
        ("obj", ctypes.c_void_p),
        ("len", ctypes.c_ssize_t),
        ("itemsize", ctypes.c_ssize_t),
    )


class _TypeSlot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("function", ctypes.c_void_p))


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_TypeSlot)),
    )


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_BufferHead), ctypes.c_int)
def _get_buffer(owner: Any, view: Any, flags: int) -> int:
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(owner.array), view, flags)
    view.contents.len //= view.contents.itemsize
    return 0


_BF_GETBUFFER, _TPFLAGS_BASETYPE = 1, 1 << 10
_slots = (_TypeSlot * 2)((_BF_GETBUFFER, ctypes.cast(_get_buffer, ctypes.c_void_p)))
_spec = _TypeSpec(b"api_support.LengthInElements", 0, 0, _TPFLAGS_BASETYPE, _slots)

# A base class that exports the buffer of `self.array` as CuPy does, with `len` in elements rather than bytes.
# It is made through the C API, because a Python class has no say in that field.
LengthInElements = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_TypeSpec))(
    ("PyType_FromSpec", ctypes.pythonapi)
)(_spec)


class OldDLPack:
    """A producer from before DLPack 1."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()
