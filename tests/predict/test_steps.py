from collections import defaultdict
from dataclasses import replace

import pytest

from shoal.predict import LatencyModel
from shoal.predict._layouts import rank_layouts
from shoal.predict._memory import bytes_needed
from shoal.predict._step import StepEstimator, ranks_on_a_node
from shoal.workloads._actions import transfers_in
from shoal.workloads._model import PRESETS
from shoal.workloads._plan import Strided, make_workload
from shoal.workloads._step import derive_step
from support.timings import write_table


def workload(model, plan):
    return make_workload(PRESETS[model], dict(word.split("=") for word in plan.split()), None)


@pytest.fixture(scope="module")
def latencies(tmp_path_factory):
    operations = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv")
    table = write_table(tmp_path_factory.mktemp("table") / "t.csv", operations=operations)
    return LatencyModel.from_files(table, ranks_per_node=8, nics_per_node=8, nic_gbps=200)


@pytest.mark.parametrize(
    ("model", "plan"),
    [
        ("tiny", "dp=4 microbatches=3"),
        ("tiny", "dp=2 tp=2 sp=on sharding=fsdp microbatches=4"),
        ("tiny", "dp=2 pp=4 sharding=zero2 microbatches=7"),
        ("tiny", "dp=2 pp=4 sharding=zero1 microbatches=2"),
        ("tiny", "cp=4"),
        ("tiny-moe", "dp=4 ep=2 pp=2"),
        ("tiny", "tp=2 pp=3 step=decode microbatches=5"),
    ],
)
def test_the_calls_are_those_that_bench_makes(latencies, model, plan):
    job, by_stage = workload(model, plan), defaultdict(list)
    for stage in range(job.plan.pp):
        for group in job.plan.groups():
            own = [each for each in transfers_in(derive_step(job, stage)) if each.group == group]
            by_stage[group].append((len(own), sum(each.size_bytes for each in own)))
    found = StepEstimator(latencies, job, None).estimate()
    assert {each.group for each in found.groups} == {
        group for group, stages in by_stage.items() if max(stages)[0]
    }
    assert all((each.calls, each.size_bytes) in by_stage[each.group] for each in found.groups)
    assert found.low_seconds < found.seconds < found.high_seconds
    assert StepEstimator(latencies, job, 1e12).lower_bound() <= StepEstimator(latencies, job, 1e12).seconds()


def test_blocking_calls_add_up(latencies):
    job = workload("tiny", "tp=4")
    calls = transfers_in(derive_step(job, 0))
    total = sum(latencies.estimate(each.operation, each.size_bytes, 4).seconds for each in calls)
    assert StepEstimator(latencies, job, None).seconds() == pytest.approx(total)


def test_compute_hides_the_gradients_but_not_tensor_parallelism(latencies):
    found = StepEstimator(latencies, workload("llama3-8b", "dp=4 tp=2"), 100e12).estimate()
    tp, dp = found.groups
    assert tp.exposed_seconds == pytest.approx(tp.alone_seconds)
    assert dp.exposed_seconds < dp.alone_seconds / 5
    assert found.seconds == pytest.approx(found.compute_seconds + tp.exposed_seconds + dp.exposed_seconds)


@pytest.mark.parametrize("microbatches", [1, 4, 29])
def test_an_even_pipeline_has_the_textbook_bubble(latencies, microbatches):
    job = workload("llama3-8b", f"pp=4 microbatches={microbatches}")
    found = StepEstimator(latencies, replace(job, model=replace(job.model, vocab=1)), 1e12).estimate()
    assert found.bubble_seconds / found.seconds == pytest.approx(3 / (microbatches + 3), rel=0.01)


def test_groups_are_placed_on_nodes_by_their_stride():
    groups = [Strided(1, 8), Strided(1, 16), Strided(2, 4), Strided(2, 32), Strided(16, 4), Strided(1, 3)]
    assert [ranks_on_a_node(group, 192, 8) for group in groups] == [8, 8, 4, 4, 1, 2]


def test_memory_follows_the_sharding():
    parameters = PRESETS["llama3-70b"].parameters
    for plan, per_parameter in {
        "sharding=ddp": 16,
        "sharding=zero1": 7,
        "sharding=zero2": 5.5,
        "sharding=fsdp": 4,
        "step=decode": 2,
    }.items():
        assert bytes_needed(workload("llama3-70b", f"dp=4 seq=8 {plan}")) / parameters == pytest.approx(
            per_parameter, rel=0.06
        )
    cached = [bytes_needed(workload("llama3-70b", f"dp=2 step=decode seq={seq}")) for seq in (1, 1001)]
    assert cached[1] - cached[0] == 1000 * 80 * 2 * 8 * 128 * 2


@pytest.mark.parametrize(("model", "devices"), [("llama3-8b", 24), ("tiny-moe", 16)])
def test_layouts_are_valid_fit_and_come_fastest_first(latencies, model, devices):
    def ranking(memory, top):
        return rank_layouts(latencies, PRESETS[model], {"layers": "4"}, devices, None, 100e12, memory, top)

    roomy = ranking(1 << 50, 1000)
    assert len(roomy.best) == roomy.valid == roomy.fitting > 10
    assert roomy.best == sorted(roomy.best, key=lambda layout: layout.step.seconds)
    assert ranking(1 << 50, 3).best == roomy.best[:3]
    for layout in roomy.best:
        plan = workload(model, layout.settings).plan
        assert (plan.ranks, plan.dp * plan.microbatches) == (devices, devices)
    memory = sorted(layout.memory_bytes for layout in roomy.best)[10]
    assert (
        ranking(memory, 1000).best
        == [layout for layout in roomy.best if layout.memory_bytes <= 0.9 * memory]
        != []
    )
