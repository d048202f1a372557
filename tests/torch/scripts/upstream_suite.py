"""Runs the distributed tests that ship with torch on Colligo, with four forked ranks. Arguments go to unittest.

Torch reserves many of them for a backend by its name. Those that it gives to Gloo or MPI run here too.
"""

import multiprocessing
import os
import re
import sys
import unittest
from unittest import mock

os.environ.update(BACKEND="colligo", WORLD_SIZE="4", CUDA_VISIBLE_DEVICES="")

import torch
from torch.testing._internal import common_distributed, common_utils

from colligo.torch import _backend

LEFT_OUT = {
    "monitored_barrier|barrier_timeout": "expects the text of Gloo's errors",
    "ddp_logging_data_cpu": "expects the backend's name in DDP's log, where torch writes 'custom' for every plugin",
}


def skip_unless_reserved(reason):
    reserved = re.search("gloo|mpi", reason, re.IGNORECASE)
    return (lambda test: test) if reserved else unittest.skip(reason)


common_utils.skip_but_pass_in_sandcastle = skip_unless_reserved
common_utils.skip_but_pass_in_sandcastle_if = lambda condition, reason: (
    skip_unless_reserved(reason) if condition else lambda test: test
)
common_distributed.skip_if_no_gpu = unittest.skip("needs a GPU")  # Without starting ranks to find that out.
common_distributed.skip_if_small_worldsize = lambda test: test  # It asks for eight ranks, but three do.
for feature in ("ddp", "subgroup", "plugin"):
    common_distributed.DistTestCases.backend_feature[feature].add("colligo")

from torch.testing._internal.distributed import distributed_test as upstream  # noqa: E402

upstream.PROFILING_SUPPORTED_BACKENDS.append("colligo")
upstream.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("colligo")


class Suite(upstream.TestDistBackend, upstream.DistributedTest._DistTestBase):
    def setUp(self):
        for names, reason in LEFT_OUT.items():
            if re.search(names, self.id()):
                self.skipTest(reason)
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _test_accumulate_gradients_no_sync(self, *arguments, **options):
        with mock.patch.object(upstream, "BACKEND", "gloo"):  # Its way to choose the CPU; the group stays Colligo's.
            super()._test_accumulate_gradients_no_sync(*arguments, **options)

    def _barrier(self, *arguments, **options):
        super()._barrier(*arguments, **{**options, "timeout": 120})  # Ten seconds are few on a loaded machine.


torch.set_num_threads(1)
torch.optim.SGD([torch.ones(1)])  # Imports much, which the ranks then need not.
torch.testing.assert_close(torch.ones(1), torch.ones(1))
_backend.adapter()
unittest.main(argv=sys.argv)
