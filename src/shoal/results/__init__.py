"""What was measured: our own format, and readers and writers of others. Private: the files are the interface."""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.results._compare import Comparison, compare, describe
    from shoal.results._csv import format_csv
    from shoal.results._json import save
    from shoal.results._model import (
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
    from shoal.results._perf_table import format_table
    from shoal.results._read import read_files
else:
    __getattr__ = lazy_exports(__name__)
