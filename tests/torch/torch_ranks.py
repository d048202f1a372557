"""Runs a test's body in forked ranks, and scripts in fresh interpreters."""

import contextlib
import functools
import inspect
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

FORK = multiprocessing.get_context("fork")
PATIENCE = 240  # Seconds. Only a hang gets this far, even on a loaded machine.
REPOSITORY = Path(__file__).parents[2]


def run_ranks(body, size, *, victims=(), timeout=PATIENCE / 2, patience=PATIENCE, **init):
    """Calls `body(rank)` on each rank of a new default group. The `victims` are expected never to return.

    No rank leaves before all have finished, so none is released from a wait by another's exit.
    """

    def main(rank, pipe, store):
        try:
            limit = timedelta(seconds=timeout)
            options = {"backend": "colligo", **init}
            dist.init_process_group(init_method=store, rank=rank, world_size=size, timeout=limit, **options)
            body(rank)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
        pipe.poll(patience)
        if dist.is_initialized():
            dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        ranks = {}
        for rank in range(size):
            ours, theirs = FORK.Pipe()
            process = FORK.Process(target=main, args=(rank, theirs, f"file://{folder}/store"))
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            if rank not in victims:
                ranks[ours] = (rank, process)

        deadline = time.monotonic() + patience
        running = set(ranks)
        while running:
            ready = wait(list(running), deadline - time.monotonic())
            assert ready, f"ranks {sorted(ranks[pipe][0] for pipe in running)} hang"
            for pipe in ready:
                running.remove(pipe)
                rank, process = ranks[pipe]
                try:
                    failure = pipe.recv()
                except EOFError:
                    process.join()
                    failure = f"exit code {process.exitcode}"
                assert failure is None, f"rank {rank}: {failure}"
        for pipe in ranks:
            pipe.send(None)
        for rank, process in ranks.values():
            process.join(PATIENCE)
            assert process.exitcode == 0, f"rank {rank} ended with {process.exitcode} in destroy_process_group"


def on_ranks(size=3, **options):
    """Makes a test of a function whose first parameter is the rank. The other parameters are pytest's."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run_ranks(functools.partial(body, **arguments), size, **options)

        signature = inspect.signature(body)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return test

    return decorate


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))


def execute(*command, status=0, limit=2 * PATIENCE, **environment):
    """Runs a command in a session of its own, which ends with it, and returns what it printed."""
    # Without cached bytecode, each `import torch` takes several times as long.
    defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": ""}
    environment = {**os.environ, **defaults, **environment}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            process.wait(limit)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    assert process.returncode == status, output
    return output


def python(*arguments, **options):
    return execute(sys.executable, *arguments, **options)


def colligo_run(ranks, *arguments, **options):
    return python("-m", "colligo", "run", "-n", str(ranks), *arguments, **options)
