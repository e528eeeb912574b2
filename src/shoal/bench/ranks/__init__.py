"""What runs in the process of each rank."""

from typing import TYPE_CHECKING

from shoal._lazy import lazy_exports

if TYPE_CHECKING:
    from shoal.bench.ranks._survey import SECRET, relevant_variables
    from shoal.bench.ranks._torch_driver import torch_name
    from shoal.bench.ranks._worker import Assignment, Report, work
else:
    __getattr__ = lazy_exports(__name__)
