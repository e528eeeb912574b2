"""Says why a job is stuck, from its trace. Private: `shoal watch` and `shoal diagnose` are the interface."""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.diagnose._finding import Fact, Finding
    from shoal.diagnose._follow import POLL_SECONDS, Follower, is_running
    from shoal.diagnose._job import Job
    from shoal.diagnose._replay import replay
    from shoal.diagnose._rules import BACKENDS
    from shoal.diagnose._schedule import as_recorded, facts_of, steps_of, to_a_hang
    from shoal.diagnose._verdict import Live, diagnose
    from shoal.diagnose._wording import describe
else:
    __getattr__ = lazy_exports(__name__)
