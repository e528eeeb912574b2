"""`make gpu-check`, and its short form in `shoal doctor`."""

import os
import subprocess
import sys

import gpu_check
import psutil
import pytest
from gpu_check import Check

import shoal
from support.agents import eventually
from support.ranks import run_ranks


def python(name, code, seconds=20, **more):
    return Check(name, seconds, [sys.executable, "-c", code], **more)


def test_a_crash_or_a_hang_hides_no_later_check(tmp_path):
    hang = "import os, time; os.fork() or open(%r, 'w').write(str(os.getpid())); time.sleep(99)"
    checks = [
        python("crash", "import os; print('last words'); os.abort()"),
        python("hang", hang % str(tmp_path / "pid"), 2),
        python("fine", "pass"),
        python("build", "exit(3)", is_needed_by_the_rest=True),
        python("later", "pass"),
    ]
    assert not gpu_check.run_all(checks, tmp_path)
    report = (tmp_path / "report.md").read_text()
    for row in (
        "crash | FAILED with exit code -6",
        "hang | FAILED to end",
        "fine | passed",
        "later | NOT RUN",
        "last words",
    ):
        assert row in report
    child = int((tmp_path / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE)
    assert gpu_check.run_all(checks[2:3], tmp_path)
    assert not gpu_check.run_all(checks[2:3], tmp_path, budget=0)


def test_the_checks_select_every_test_that_needs_a_gpu(tmp_path):
    """One collection tells which tests skip for want of a GPU, and which the checks' expressions match."""
    (tmp_path / "selection.py").write_text(
        """
import pathlib, gpu_check
from _pytest.mark import KeywordMatcher
from _pytest.mark.expression import Expression

def pytest_collection_finish(session):
    commands = [check.command for check in gpu_check.checks_for(pathlib.Path()) if "-k" in check.command]
    for item in session.items:
        needs = any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers("skipif"))
        matcher = KeywordMatcher.from_item(item)
        own = [words for *_, path, _, words in commands if item.nodeid.startswith(path)]
        if needs != any(Expression.compile(words).evaluate(matcher) for words in own):
            print("\\nUNEXPECTED", "left out" if needs else "selected", item.nodeid)
"""
    )
    paths = {check.command[-3] for check in gpu_check.checks_for(tmp_path) if "-k" in check.command}
    with_gpu_tests = subprocess.check_output(
        ["grep", "-rlE", "needs_gpu|needs a GPU", "--include=test_*.py", "tests"],
        cwd=gpu_check.ROOT,
        text=True,
    )
    assert set(with_gpu_tests.split()) - {"tests/device/test_checks.py"} <= paths
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{gpu_check.ROOT / 'tests'}"}
    command = [*gpu_check.PYTEST, "-p", "selection", "--collect-only", *paths]
    output = subprocess.check_output(command, cwd=gpu_check.ROOT, env=environment, text=True)
    unexpected = [line for line in output.splitlines() if line.startswith("UNEXPECTED")]
    # More ranks would compile each kernel again, and the machine has no libfabric.
    assert [line for line in unexpected if "cpus_bits" not in line and "fabric" not in line] == []


@pytest.mark.parametrize(
    ("path", "is_full", "line"),
    [
        (
            "auto",
            False,
            "staged through the host; a self-test passed, and SHOAL_DEVICE_PATH=direct also passed",
        ),
        ("auto", True, "SHOAL_DEVICE_PATH=direct would be staged (rank 0: could not allocate"),
        ("direct", False, "tensors go direct, through GPU memory"),
        ("direct", True, "is set, but tensors would be staged"),
    ],
)
def test_doctors_check(fakes, path, is_full, line):
    def body(place):
        from shoal.torch import check_gpu

        gpu, os.environ["SHOAL_DEVICE_PATH"] = fakes.open(place), path
        gpu["free bytes"] *= not is_full
        try:
            return check_gpu(gpu.device), False
        except shoal.ShoalError as error:
            return str(error), True
        finally:
            gpu.assert_nothing_is_left()

    [(text, has_raised)] = run_ranks(body, 1)
    assert (line in text, has_raised) == (True, path == "direct" and is_full), text
