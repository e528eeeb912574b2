import pytest

from shoal.p2p import Agent
from support.bench import bench, refusal, shoal

QUICK = ["--iters", 3, "--warmup", 1]


def test_pairs_across_nodes_read_and_write_scattered_blocks():
    flags = [
        "--transfer",
        "all",
        "--block",
        "4K",
        "-b",
        "5K",
        "-e",
        "1M",
        "-f",
        200,
        "-n",
        4,
        "--ranks-per-node",
        2,
    ]
    rows = bench(*flags, *QUICK)["measurements"]
    assert [(row["operation"], row["size_bytes"]) for row in rows] == [
        (name, size) for name in ("read", "write") for size in (4096, 1024000)
    ]
    for row in rows:
        assert (row["status"], row["groups"], row["nodes"], row["algorithm"][:3]) == ("correct", 2, 2, "tcp")
    assert "scattered 4 KiB blocks" in shoal("bench", *flags, "--dry-run").out


@pytest.mark.parametrize("operation", ["read", "write"])
def test_a_block_that_is_left_out_is_found(operation):
    def leave_one_out():
        whole = getattr(Agent, operation)
        setattr(Agent, operation, lambda self, local, remote: whole(self, local[1:], remote[1:]))

    results = bench(
        "--transfer",
        operation,
        "--block",
        "1K",
        "-b",
        "64K",
        "-e",
        "64K",
        *QUICK,
        before=leave_one_out,
        code=1,
    )
    assert [row["status"] for row in results["measurements"]] == ["wrong"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--transfer raed", 'did you mean "read"'),
        ("--transfer read -n 3", "even number"),
        ("--transfer read --backend gloo", "no other backend"),
        ("--transfer read --collective gather", "no collective"),
        ("--transfer read --pairs", "do not go together"),
        ("--transfer read --block 0", "1 byte or more"),
        ("--transfer read --block 1", "blocks or fewer"),
        ("--block 4K", "needs --transfer"),
    ],
)
def test_flags_that_do_not_fit_are_named(flags, cause):
    assert cause in refusal("bench", *flags.split())
