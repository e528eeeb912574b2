"""The table of the kinds of benchmark. Each kind is a folder here, and a subcommand of `shoal bench`.

A kind's `_plan.py` has a function `plan(options, ...) -> Run`, and does not load torch. The further parameters of
`plan` are the subcommand's own options, and its docstring is the help text. A kind that needs more than `CallTask`
or `StepTask` defines its subclass of `Task` there too, and the `Measurer` for it in `_measure.py`.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

# Each kind, and the shared options that its help page hides because they offer it no choice.
KINDS: dict[str, tuple[str, ...]] = {
    "sweep": (),
    "pairs": ("framework", "warmup", "barrier"),
    "config": (),
    "workload": ("framework",),
    "replay": ("framework", "barrier"),
    "transfer": ("framework", "backend"),
    "experts": ("framework",),
}


def planner(kind: str) -> Callable[..., Any]:
    plan: Callable[..., Any] = resolve_name(f"{__name__}.{kind}._plan:plan")
    return plan
