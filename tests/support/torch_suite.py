"""Runs PyTorch's own distributed tests for gloo on three forked ranks, and writes each outcome to a JSON file.

Usage: torch_suite.py OUTCOMES.json [TEST ...]
"""

import json
import os
import sys
import tempfile
import unittest
from pathlib import Path

os.environ.update(BACKEND="gloo", WORLD_SIZE="3")

import torch.distributed as dist
from torch.testing._internal import common_utils
from torch.testing._internal.distributed import distributed_test

from shoal.torch._backend import backend_of

# Its test runner would set this.
common_utils.SEED = 1234
# In this test two ranks leave while the third waits for its timeout, so it sometimes fails on gloo too. torch skips
# it from 2.13.
RACY = "test_barrier_timeout_arg"


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    evidence = None

    def setUp(self):
        super().setUp()
        # Without this no rank starts, and every test passes.
        self._start_processes(common_utils.torch.multiprocessing.get_context("fork").Process)

    def run_test(self, test_name, parent_pipe):
        world = dist.group.WORLD
        super().run_test(test_name, parent_pipe)
        backend = backend_of(world, None)
        sent = backend and backend._native._counters()[1]
        Path(self.evidence, f"{test_name}.{self.rank}").write_text(json.dumps(sent))


def outcome_of(name):
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    if problems := result.errors + result.failures:
        return {"status": "failed", "detail": problems[0][1]}
    if result.skipped:
        return {"status": "skipped"}
    ranks = Path(Suite.evidence).glob(f"{name}.*")
    return {"status": "passed", "bytes_sent": [json.loads(file.read_text()) for file in ranks]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as Suite.evidence:
        names = sys.argv[2:] or [
            name for name in unittest.defaultTestLoader.getTestCaseNames(Suite) if name != RACY
        ]
        Path(sys.argv[1]).write_text(json.dumps({name: outcome_of(name) for name in names}))
