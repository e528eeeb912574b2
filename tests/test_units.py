import pytest

from shoal.ops import bus_bandwidth
from shoal.units import format_ranks, format_seconds, format_size


def test_rank_lists_fold_runs_of_three():
    assert format_ranks([3]) == "rank 3"
    assert format_ranks([9, 0, 1, 2, 3, 5, 6]) == "ranks 0-3, 5, 6, 9"


def test_sizes_and_times_take_the_fitting_unit():
    assert [format_size(size) for size in (0, 1023, 1536, 1 << 30)] == ["0 B", "1023 B", "1.5 KiB", "1 GiB"]
    assert [format_seconds(time) for time in (2.5e-6, 999.9e-6, 0.0123, 2)] == [
        "2.5 us",
        "1 ms",
        "12.3 ms",
        "2 s",
    ]


@pytest.mark.parametrize(
    ("operation", "factor"), [("all_reduce", 1.75), ("all_gather", 0.875), ("broadcast", 1)]
)
def test_bus_bandwidth_has_nccl_tests_factors(operation, factor):
    assert bus_bandwidth(operation, 1000, 8, 0.5) == 2000 * factor
