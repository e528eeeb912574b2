"""Estimates of communication time, from a few measurements to any size and number of ranks."""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.predict._check import HoldOut, Normality, Suspect, hold_outs, judge, suspects_in
    from shoal.predict._devices import USUAL_UTILISATION, known_device
    from shoal.predict._job import JobPrice, price_job
    from shoal.predict._layouts import Ranking, rank_layouts
    from shoal.predict._model import Estimate, LatencyModel
    from shoal.predict._network import MAX_RANKS, Topology
    from shoal.predict._queries import Answer, answer
    from shoal.predict._step import Pricer, StepPrice
    from shoal.predict._systems import EXAMPLE, Point, choose_system, matching, read_systems, systems_in
else:
    __getattr__ = lazy_exports(__name__)


__all__ = ["Estimate", "LatencyModel"]
