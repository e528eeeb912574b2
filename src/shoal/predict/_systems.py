"""Groups measurements by system (backend, version and device), so that no two systems are mixed by accident."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from shoal._names import normalize_name, quoted
from shoal.errors import UsageError
from shoal.ops import DTYPES, OPERATIONS, TABLE
from shoal.results import GOOD, Measurement, Results, read_files

EXAMPLE = Path(str(files("shoal.predict").joinpath("l40s_2.27.3.csv")))
_MAX_LISTED = 8


class Point(NamedTuple):
    """One measured time. `shoal predict check` saves these fields under their names."""

    operation: str
    dtype: str
    size_bytes: int
    ranks: int
    nodes: int | None  # None if the file does not say
    seconds: float
    spread: float = 0.0  # the relative spread between its iterations
    place: str = ""  # the file and line

    @property
    def ranks_per_node(self) -> int | None:
        return self.nodes and -(-self.ranks // self.nodes)

    @property
    def known_dtype(self) -> str | None:
        return DTYPES.find(self.dtype)


@dataclass
class System:
    backend: str
    version: str
    device: str
    sources: dict[str, None] = field(default_factory=dict)  # the files, as an ordered set
    points: list[Point] = field(default_factory=list)
    unnamed_in: str = ""  # the file, if it does not name the device

    def __str__(self) -> str:
        unnamed = f"the device of {self.unnamed_in}" if self.unnamed_in else "an unnamed device"
        return f"{self.backend} {self.version}".strip() + f" on {self.device or unnamed}"


def operation_of(name: str) -> str:
    """The operation that the model uses for `name`. An uneven all_to_all counts as an even one of its size."""
    return (TABLE[name].runs_as or name) if name in TABLE else name


def point_of(row: Measurement, source: str = "") -> Point | None:
    """Returns None for a row that is not a valid measurement of a collective."""
    if not (row.status in GOOD and row.time_seconds and row.ranks > 1 and row.operation in OPERATIONS):
        return None
    if row.size_bytes == 0 and row.operation != "barrier":  # NCCL returns from such a call at once.
        return None
    place = f"{source}, {row.place}" if row.place else source
    spread = row.timing.spread if row.timing else 0.0
    return Point(
        row.operation, row.dtype, row.size_bytes, row.ranks, row.nodes, row.time_seconds, spread, place
    )


def systems_in(runs: Iterable[Results]) -> list[System]:
    found: dict[tuple[str, ...], System] = {}
    for results in runs:
        versions = results.environment.versions
        default_version = f"(torch {versions['torch']})" if "torch" in versions else ""
        # Rows with a forced algorithm or uneven splits count only for an operation that has no other rows.
        rows = results.measurements
        plain = [row for row in rows if not row.variant and row.operation == operation_of(row.operation)]
        covered = {(row.backend, row.operation) for row in plain}
        others = [row for row in rows if (row.backend, operation_of(row.operation)) not in covered]
        for row in plain + others:
            if point := point_of(row, results.source):
                # Older tables name no device, so each such file counts as a system of its own.
                unnamed = "" if row.device else re.sub(r" \(run \d+\)$", "", results.source)
                key = row.backend, versions.get(row.backend) or default_version, row.device
                system = found.setdefault(
                    (*map(normalize_name, key), unnamed), System(*key, unnamed_in=unnamed)
                )
                system.sources[results.source] = None
                system.points.append(point._replace(operation=operation_of(point.operation)))
    return list(found.values())


def read_systems(paths: Sequence[Path]) -> list[System]:
    if systems := systems_in(read_files(paths)):
        return systems
    raise UsageError(
        f"{', '.join(map(str, paths)) or 'no file'}: no good measurement of a collective on 2 ranks or more"
    )


def _listing(systems: Sequence[System]) -> str:
    names = [f"{system} ({', '.join(list(system.sources)[:2])})" for system in systems[:_MAX_LISTED]]
    return "; ".join(names + ["and more"] * (len(systems) > _MAX_LISTED))


def matching(systems: Sequence[System], words: str | None) -> list[System]:
    """The systems whose name contains all the words. Whole words are preferred, so that b200 excludes gb200."""
    wanted = (words or "").split()
    parts = list(map(normalize_name, wanted))
    if found := [each for each in systems if all(part in normalize_name(str(each)) for part in parts)]:
        patterns = [rf"(?i)(?<![^\W_]){re.escape(word)}(?![^\W_])" for word in wanted]
        return [each for each in found if all(re.search(word, str(each)) for word in patterns)] or found
    raise UsageError(f"no system matches {quoted(words)}; there is {_listing(systems)}")


def choose_system(systems: Sequence[System], words: str | None, mix: bool) -> System:
    first, *others = found = matching(systems, words)
    if not others:
        return first
    if not mix:
        raise UsageError(
            f"the measurements are of different devices, backends or versions: {_listing(found)}. "
            "Choose one with --system WORDS (system=), or pool them with --mix (mix=True)"
        )
    backend, version, device = (
        " + ".join(dict.fromkeys(filter(None, names)))
        for names in zip(*((each.backend, each.version, each.device) for each in found), strict=True)
    )
    sources = {source: None for each in found for source in each.sources}
    return System(backend, version, device, sources, [point for each in found for point in each.points])
