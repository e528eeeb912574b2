"""The task that times a whole sequence of calls as one step. Workloads and replays build on it."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from shoal.bench._call_task import CallSpec, buffers_per_round
from shoal.bench._task import Task
from shoal.results import Status, Step
from shoal.workloads import Action, Start, Transfer, Wait, transfers_in

MATMUL_COLUMNS = 1024


def spec_of(transfer: Transfer) -> CallSpec:
    return CallSpec(**{name: value for name, value in vars(transfer).items() if name != "group"})


def standalone_spec(transfer: Transfer) -> CallSpec:
    """The call as it is measured outside its step. A send_recv becomes a ring shift, so all ranks take part."""
    return replace(spec_of(transfer), send_to=(1,), receive_from=(-1,))


def step_buffer_bytes(actions: list[Action], group_sizes: Mapping[str, int], device: str) -> int:
    """The memory of the buffers that `assign_slots` allocates for these actions."""
    running: Counter[Transfer] = Counter()
    max_running: Counter[Transfer] = Counter()
    for action in actions:
        if isinstance(action, Wait):
            running[action.start.transfer] -= 1
        elif isinstance(action, Start | Transfer):
            transfer = action.transfer if isinstance(action, Start) else action
            max_running[transfer] = max(max_running[transfer], running[transfer] + 1)
            running[transfer] += isinstance(action, Start)
    calls = Counter(transfers_in(actions))
    return sum(
        min(count + buffers_per_round(transfer.size_bytes, device) - 1, calls[transfer])
        * spec_of(transfer).buffer_bytes(group_sizes[transfer.group])
        for transfer, count in max_running.items()
    )


@dataclass(frozen=True, kw_only=True)
class StepTask(Task):
    measurer = "shoal.bench.ranks._step_measurer:StepMeasurer"
    is_replay: ClassVar[bool] = False

    compute: bool  # whether the step's `Compute` actions run
    # The tokens, hidden size and dtype of the matmuls that a `Compute` runs. With None, it only pauses.
    matmuls: tuple[int, int, str] | None = None
    standalone: tuple[Transfer, ...] = ()  # the calls that earlier tasks of the run measure one by one

    @abstractmethod
    def actions_of(self, rank: int) -> list[Action]: ...

    @abstractmethod
    def groups_of(self, rank: int) -> dict[str, list[int]]:
        """The members of each of the step's groups. The list is empty if `rank` is not in that group."""

    def outcome(self, backend: str, status: Status, detail: str = "") -> Step:
        return Step(
            compute=self.compute,
            is_replay=self.is_replay,
            task=self.name,
            backend=backend,
            device=self.device,
            ranks=self.placement.size,
            status=status,
            detail=detail,
        )
