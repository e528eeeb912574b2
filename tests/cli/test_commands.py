import re

import pytest

from support.commands import SHOAL, launched, python, run


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        (["bench"], {"SHOAL_TRANSPORT": "ib"}, "SHOAL_TRANSPORT=ib is not valid"),
        (["bench"], {"RANK": "0", "WORLD_SIZE": "2"}, "set MASTER_ADDR"),
        (["doctor"], {"SHOAL_SOCKET_IFNAME": "nope0"}, "no such interface"),
        (["doctor"], {"RANK": "2", "WORLD_SIZE": "2"}, "do not name a rank"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(arguments, environment, cause):
    result = run([*SHOAL, *arguments], **environment)
    assert result.returncode == 2
    assert cause in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def test_help_does_not_load_torch():
    code = """
        import atexit, sys
        atexit.register(lambda: print("torch" in sys.modules))
        from shoal.cli import main
        sys.argv = ["shoal", "--help"]
        main()
    """
    output = run(python(code)).stdout
    assert "doctor" in output
    assert output.endswith("False\n")


def test_doctor_describes_the_machine():
    result = run([*SHOAL, "doctor"])
    assert result.returncode == 0, result
    for fact in (
        r"torch 2\.\d+",
        "SIMD level (sse2|avx2|avx512|neon)",
        r"lo \(127\.0\.0\.1\)",
        "shm on this host",
    ):
        assert re.search(fact, result.stdout)


def test_doctor_says_how_to_register_the_backend():
    result = run([*SHOAL, "doctor"], TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert result.returncode == 1
    assert "FIX: `import torch` does not register Shoal" in result.stdout


def test_doctor_checks_that_launched_ranks_reach_each_other():
    results = launched([*SHOAL, "doctor"], 3, each=[{}, {"SHOAL_HOST_ID": "other"}, {}])
    assert [result.returncode for result in results] == [0, 0, 0], results
    for finding in ("all 3 reach each other", "rank 1: tcp", "rank 2: shm"):
        assert finding in results[0].stdout


def test_doctor_says_when_ranks_do_not_meet():
    (result,) = launched([*SHOAL, "doctor", "--timeout", "1"], 1, WORLD_SIZE="2")
    assert result.returncode == 1
    assert re.search("FIX: rank 0 on .* did not meet .* check MASTER_ADDR", result.stdout)
