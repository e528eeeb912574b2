"""Lists the actions of one step, which are the same for all ranks of a pipeline stage. The schedule is 1F1B."""

from collections.abc import Iterator
from dataclasses import replace

from shoal.workloads._actions import Action, Compute, Transfer
from shoal.workloads._data_parallel import data_parallel_for
from shoal.workloads._layers import BACKWARD, FORWARD, Layers
from shoal.workloads._plan import Workload

_NEXT, _PREVIOUS = 1, -1


class _Stage:
    def __init__(self, workload: Workload, stage: int) -> None:
        model, plan = workload.model, workload.plan
        self._model, self._plan, self._stage = model, plan, stage
        self._is_first, self._is_last = stage == 0, stage == plan.pp - 1
        self._layers = Layers(workload)
        self._dp = data_parallel_for(plan, self._layers)
        self._layer_ids = workload.layers_of(stage)
        self._units = [model.attention() + model.feed_forward(layer) for layer in self._layer_ids]
        self._embedding = [model.embedding()] if self._is_first else []
        # Across stages a tied head is a weight of its own, as in PyTorch's pipelining.
        head = [] if model.tied and self._is_first else [model.embedding()]
        self._head = [model.norm(), *head] if self._is_last else []
        self._root = self._embedding + self._head

    def _forward(self, microbatch: int) -> Iterator[Action]:
        yield from self._dp.before_unit(self._root, self._units[0], FORWARD, microbatch)
        if self._is_first:
            yield from self._layers.embedding(FORWARD)
        for layer, unit, following in zip(self._layer_ids, self._units, [*self._units[1:], []], strict=True):
            yield from self._dp.before_unit(unit, following, FORWARD, microbatch)
            yield from self._layers.attention(FORWARD)
            yield from self._layers.feed_forward(layer, FORWARD)
        if self._is_last:
            yield from self._layers.head(FORWARD)

    def _backward(self, microbatch: int) -> Iterator[Action]:
        dp = self._dp
        yield from dp.before_unit(
            [], self._units[-1], BACKWARD, microbatch
        )  # The root unit is still gathered.
        if self._is_last:
            yield from self._layers.head(BACKWARD)
            yield from dp.gradients_ready(self._head, microbatch)
        steps = zip(self._layer_ids, self._units, [[], *self._units[:-1]], strict=True)
        for layer, unit, following in reversed(list(steps)):
            yield from dp.before_unit(unit, following, BACKWARD, microbatch)
            yield from self._layers.feed_forward(layer, BACKWARD)
            yield from dp.gradients_ready(self._model.feed_forward(layer), microbatch)
            yield from self._layers.attention(BACKWARD)
            yield from dp.gradients_ready(self._model.attention(), microbatch)
            yield from dp.after_backward(unit)
        if self._is_first:
            yield from self._layers.embedding(BACKWARD)
            yield from dp.gradients_ready(self._embedding, microbatch)
        yield from dp.after_backward(self._root)

    def _send_recv(self, send: int = 0, receive: int = 0) -> Iterator[Transfer]:
        """Each argument is _NEXT, _PREVIOUS, or 0 for no message. A stage that does not exist is skipped."""
        send_to, receive_from = (
            (distance,) if distance and 0 <= self._stage + distance < self._plan.pp else ()
            for distance in (send, receive)
        )
        if send_to or receive_from:
            for transfer in self._layers.pipeline_transfer():
                yield replace(transfer, send_to=send_to, receive_from=receive_from)

    def actions(self) -> Iterator[Action]:
        plan, count = self._plan, self._plan.microbatches
        warm_up = count if plan.step == "decode" else min(plan.pp - 1 - self._stage, count)
        for microbatch in range(warm_up):
            yield from self._send_recv(receive=_PREVIOUS)
            yield from self._forward(microbatch)
            yield from self._send_recv(send=_NEXT)
        if plan.step == "decode":
            return
        if warm_up < count:
            yield from self._send_recv(receive=_PREVIOUS)
        for microbatch in range(warm_up, count):
            yield from self._forward(microbatch)
            yield from self._send_recv(send=_NEXT, receive=_NEXT)
            yield from self._backward(microbatch - warm_up)
            yield from self._send_recv(send=_PREVIOUS, receive=_PREVIOUS if microbatch + 1 < count else 0)
        for microbatch in range(count - warm_up, count):
            yield from self._send_recv(receive=_NEXT)
            yield from self._backward(microbatch)
            yield from self._send_recv(send=_PREVIOUS)
        yield from self._dp.finish()
        if plan.sp:  # The gradients of weights that tp does not split cover only this rank's positions.
            unsplit = [
                weight for unit in (self._root, *self._units) for weight in unit if not weight.tp_split
            ]
            elements = sum(weight.elements for weight in unsplit)
            shards = 1 if plan.sharding == "ddp" else plan.dp * plan.cp
            yield from self._layers.transfer("tp", "all_reduce", -(-elements // shards), plan.grad_dtype)


def derive_step(workload: Workload, stage: int) -> list[Action]:
    """Neighbouring Compute actions are merged into one."""
    actions: list[Action] = []
    for action in _Stage(workload, stage).actions():
        if isinstance(action, Compute) and actions and isinstance(last := actions[-1], Compute):
            actions[-1] = Compute(last.flops + action.flops)
        elif action != Compute(0):
            actions.append(action)
    return actions
