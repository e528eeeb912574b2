"""The diagnosis of flight-recorder dumps, which these tests write in torch's format."""

import json
import pickle
from collections import Counter

import pytest

from support.bench import shoal

pytestmark = pytest.mark.parametrize(
    "encode", [pickle.dumps, lambda dump: json.dumps(dump).encode()], ids=["pickle", "json"]
)


def diagnosis(folder, encode, backend, calls_by_rank, members=None):
    """A call is its group, its name, and whether it has completed. gloo's dumps do not list `members`."""
    (dumps := folder / "dumps").mkdir()
    for rank, calls in enumerate(calls_by_rank):
        entries, counts = [], Counter()
        for group, name, has_completed in calls:
            is_message = name.startswith(("send", "recv"))
            counts[group] += not is_message
            entries.append(
                {
                    "process_group": [group, "default_pg" if group == "world" else "undefined"],
                    "profiling_name": f"{backend}:{name}",
                    "collective_seq_id": counts[group],
                    "is_p2p": is_message,
                    "input_sizes": [[4]],
                    "input_dtypes": ["Float"],
                    "state": "completed" if has_completed and backend == "nccl" else "scheduled",
                    "retired": has_completed,
                    "time_created_ns": 1000 + len(entries),
                    "frames": [{"filename": "train.py", "line": len(entries) + 1, "name": "main"}],
                }
            )
        config = {group: {"ranks": str(ranks)} for group, ranks in (members or {}).items()}
        (dumps / f"dump_{rank}").write_bytes(
            encode({"version": "2.10", "pg_config": config, "entries": entries})
        )
    result = shoal(
        "diagnose", dumps, "--steps", "--json", folder / "found", "--perfetto", folder / "timeline"
    )
    assert (result.code, "stuck\n" in result.out) == (3, True), result
    assert json.loads((folder / "timeline").read_text())["traceEvents"]
    found = json.loads((folder / "found").read_text())
    return found["verdict"], found["culprit_ranks"], found["sites"][0]["line"]


STEP = "world", "all_reduce", True


def test_a_rank_that_makes_another_call(encode, tmp_path):
    calls = [[STEP, ("world", name, False)] for name in ("all_reduce", "barrier", "barrier")]
    assert diagnosis(tmp_path, encode, "gloo", calls) == ("mismatch", [0], 2)


def test_a_rank_that_makes_one_call_fewer(encode, tmp_path):
    waiting = [STEP, ("world", "all_reduce", False)]
    assert diagnosis(tmp_path, encode, "gloo", [waiting, waiting, [STEP]]) == ("stalled", [2], 1)


def test_a_cycle_through_groups_whose_members_are_not_listed(encode, tmp_path):
    orders = ["row0", "column0"], ["column1", "row0"], ["column0", "row1"], ["row1", "column1"]
    calls = [
        [*((group, "all_reduce", True) for group in order), (order[0], "all_reduce", False)]
        for order in orders
    ]
    assert diagnosis(tmp_path, encode, "gloo", calls) == ("deadlock", [0, 1, 2, 3], 3)


def test_waits_through_a_pipeline_and_an_expert_group_end_at_the_two_ranks_that_stopped(encode, tmp_path):
    members = {"experts": [4, 5, 6, 7]} | {f"pipeline{rank}": [rank, rank + 4] for rank in range(4)}
    first_stage = [[(f"pipeline{rank}", "send 0->1", False)] for rank in range(4)]
    stopped = [("experts", "all_to_all", True)]
    waiting = [*stopped, ("experts", "all_to_all", False)]
    calls = [*first_stage, waiting, stopped, waiting, stopped]
    assert diagnosis(tmp_path, encode, "nccl", calls, members) == ("stalled", [5, 7], 1)
