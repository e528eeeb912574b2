from dataclasses import replace

import pytest

from shoal import ep
from support.bench import bench, refusal, shoal

SMALL = ["tokens=40", "hidden=200", "top_k=3", "--iters", 2, "--warmup", 1]


def test_every_routing_and_mode_is_measured_and_checked():
    flags = ["--dispatch", "all", "mode=all", "-d", "bfloat16,fp8", "-n", 3, "--ranks-per-node", 2, *SMALL]
    rows = bench(*flags)["measurements"]
    assert {row["status"] for row in rows} == {"correct"}
    kinds = {(row["backend"], row["operation"], row["size_bytes"]) for row in rows}
    assert kinds == {
        (backend, *kind)
        for backend in ("shoal", "gloo")
        for kind in (("dispatch", 16000), ("combine", 16000), ("dispatch", 8000))
    }
    assert len(rows) == 2 * 3 * len(kinds)
    assert "skewed top-3 of 258 experts" in shoal("bench", *flags, "--dry-run").out


def test_the_number_of_experts_is_taken_in_any_letter_case():
    assert "of 16 experts" in shoal("bench", "experts", "Experts=16", "--dry-run").out


@pytest.mark.parametrize("operation", ["dispatch", "combine"])
def test_rows_in_the_wrong_order_are_found(operation):
    def reverse_rows():
        right = getattr(ep.Dispatcher, operation)

        def wrong(*arguments, **named):
            result = right(*arguments, **named)
            return replace(result, x=result.x.flip(0))

        setattr(ep.Dispatcher, operation, wrong)

    rows = bench("--dispatch", "uniform", "--backend", "shoal", *SMALL, before=reverse_rows, code=1)[
        "measurements"
    ]
    assert {row["operation"]: row["status"] for row in rows}[operation] == "wrong"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dispatch skewd", 'did you mean "skewed"'),
        ("--dispatch all token=4", 'did you mean "tokens"'),
        ("--dispatch all tokens=0", "from 1 to"),
        ("--dispatch all experts=7", "multiple of the 2 ranks"),
        ("--dispatch all -d int8", "cannot be int8"),
        ("--dispatch all -b 1M", "tokens="),
    ],
)
def test_bad_flags_are_refused(flags, cause):
    assert cause in refusal("bench", *flags.split())
