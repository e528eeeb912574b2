"""Derives the calls of a training or decoding step from a model and a parallel plan. This package is private."""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.workloads._actions import Action, Compute, Start, Transfer, Wait, transfers_in
    from shoal.workloads._hugging_face import find_model
    from shoal.workloads._layers import Layers
    from shoal.workloads._model import Model, Weight
    from shoal.workloads._plan import Plan, Strided, Workload, is_whole_number, make_workload, plan_values
    from shoal.workloads._step import derive_step
else:
    __getattr__ = lazy_exports(__name__)
