"""Measures a backend as a job meets it. Private: `shoal bench` is the interface.

A config, a sweep or a workload becomes a `Run` of tasks without loading torch. `ranks/` is what then runs on them.
"""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.bench._experts import plan_experts
    from shoal.bench._launch import check_runnable, execute
    from shoal.bench._memory import bytes_per_rank
    from shoal.bench._options import Options
    from shoal.bench._placement import OnNodes, Placement
    from shoal.bench._reach import check_loopback, check_ranks
    from shoal.bench._record import Record
    from shoal.bench._replay import plan_replay
    from shoal.bench._sweep import Sweep, plan_sweep
    from shoal.bench._tasks import CallTask, Run, ScanTask, StepTask, Task
    from shoal.bench._transfers import plan_transfers
    from shoal.bench._workload import plan_workload, steps_of
    from shoal.bench.config import find_config, plan_config
else:
    __getattr__ = lazy_exports(__name__)
