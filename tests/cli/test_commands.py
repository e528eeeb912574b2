import re

import pytest

from support.commands import SHOAL, launched, python, run, torchrun


def table_rows(output):
    return [
        re.split(r"\s{2,}", line.strip()) for line in output.splitlines() if re.match(r"\s*\d+ (B|.iB)", line)
    ]


def test_bench_compares_shoal_with_real_gloo():
    result = run([*SHOAL, "bench"], SHOAL_REPLACE="gloo", SHOAL_DEBUG="1")
    assert result.returncode == 0, result.stderr
    rows = table_rows(result.stdout)
    assert (rows[0][0], rows[-1][0]) == ("8 B", "128 MiB")
    assert all(row[-1] == "correct" and row[-2].endswith("x") for row in rows)
    latency, bandwidth = rows[-1][1:3]
    assert float(bandwidth) == pytest.approx((128 << 20) / float(latency.removesuffix(" ms")) / 1e6, rel=0.01)
    assert len(re.findall(r"shoal: rank 0, group", result.stderr)) == 2, (
        "the default group, and one for shoal"
    )


def test_bench_measures_the_launchers_ranks():
    result = run([*torchrun(3), "-m", "shoal", "bench", "--backend", "Shoal"])
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("3 ranks") == 1
    assert {row[-1] for row in table_rows(result.stdout)} == {"correct"}


def test_bench_exits_1_on_a_wrong_result():
    code = """
        import sys, torch.distributed as dist
        from shoal.bench import _sweep
        from shoal.cli import main
        _sweep.SIZES, real = (8, 1024), dist.all_reduce
        def faulty(tensor, op=dist.ReduceOp.SUM, group=None):
            real(tensor, op, group)
            if group is not None and dist.get_backend(group) == "gloo" and dist.get_rank() and len(tensor) > 2:
                tensor[-1] += 1
        dist.all_reduce, sys.argv = faulty, ["shoal", "bench"]
        main()
    """
    first, second = launched(python(code), 2)
    assert (first.returncode, second.returncode) == (1, 1)
    assert [row[-1] for row in table_rows(first.stdout)] == ["correct", "WRONG: gloo"]


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        (["bench", "--backend", "shoal,glue"], {}, '"glue" is not a backend'),
        (["bench", "-n", "1"], {}, "Invalid value"),
        (["bench", "-n", "1000000"], {}, "of memory"),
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
