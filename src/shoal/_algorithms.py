"""Which of Shoal's algorithms can be chosen, within a host (scale-up) and between hosts (scale-out)."""

from typing import Literal

from shoal._names import Names
from shoal.errors import UsageError
from shoal.ops import COLLECTIVES, OPERATIONS, TABLE

Level = Literal["up", "out"]
VARIABLES: dict[Level, str] = {"up": "SHOAL_SCALE_UP", "out": "SHOAL_SCALE_OUT"}


def algorithms_of(operation: str, level: Level) -> Names:
    """The algorithms that a user may choose for `operation`. The aliases are oneCCL's names."""
    choices = TABLE[operation].scale_up if level == "up" else TABLE[operation].scale_out
    return Names(("default", *choices), topo="default", naive="direct", flat="direct", nreduce="scatter")


def parse_choices(text: str, level: Level) -> dict[str, str]:
    """Parses text like `all_reduce=ring,broadcast=tree` into each operation's algorithm, omitting defaults."""
    variable, choices = VARIABLES[level], {}
    for entry in filter(str.strip, text.replace(";", ",").split(",")):
        name, equals, algorithm = entry.replace(":", "=").partition("=")
        if not equals:
            raise UsageError(f"{variable}={text} is not valid; name the operation too, as in all_reduce=ring")
        operation = COLLECTIVES.get(OPERATIONS.find(name) or name, variable)
        choices[operation] = algorithms_of(operation, level).get(algorithm, f"{variable}, for {operation}")
    return {operation: name for operation, name in sorted(choices.items()) if name != "default"}
