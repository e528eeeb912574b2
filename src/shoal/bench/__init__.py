"""Measures backends through PyTorch or JAX, as a job uses them. Private: `shoal bench` is the interface.

A kind of benchmark (see `kinds/`) turns its options into a `Run` of tasks, without loading torch. `execute` then
starts the ranks, on which `ranks/` times and verifies each task.
"""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.bench._collector import ResultsCollector
    from shoal.bench._connectivity import check_loopback, check_ranks
    from shoal.bench._dry_run import plan_lines
    from shoal.bench._launch import check_runnable, execute
    from shoal.bench._options import Options, is_setting
    from shoal.bench._task import Run
    from shoal.bench.kinds import KINDS, planner
else:
    __getattr__ = lazy_exports(__name__)
