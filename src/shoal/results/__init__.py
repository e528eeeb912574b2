"""Benchmark results: Shoal's stored format, and readers and writers of other tools' formats.

This package is private. The files are the public interface.
"""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.results._compare import Comparison, compare, describe
    from shoal.results._csv_export import format_csv
    from shoal.results._json import save
    from shoal.results._nccl_perf import format_nccl_perf
    from shoal.results._read import read_files
    from shoal.results._schema import (
        GOOD,
        Environment,
        GroupCost,
        Link,
        Measurement,
        PathUse,
        Results,
        Scan,
        Status,
        Step,
        Suspect,
        Timing,
    )
else:
    __getattr__ = lazy_exports(__name__)
