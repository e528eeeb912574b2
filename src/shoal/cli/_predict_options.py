"""The options that all subcommands of `shoal predict` share: which measurements to read, and what to save."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from shoal._files import write_text
from shoal._names import printable
from shoal.cli._outputs import Outputs, option

if TYPE_CHECKING:
    from shoal.predict import LatencyModel
    from shoal.report import Table

_DATA, _NODES, _FILES = "Measurements", "Topology", "Results"
_TABLE = (
    "Read Shoal's JSON, an nccl-tests log or a table. May be repeated. Default: an example from L40S GPUs."
)
_SYSTEM = "If the files cover several backends, devices or versions, use the one whose name has these words."
_RANKS_PER_NODE = "The number of ranks on a node. Default: as measured, or else up to 8."
_NICS = "The number of NICs on a node. Needed with --nic-gbps if only one node was measured."


def note(text: str) -> None:
    print(f"shoal: {printable(text)}", file=sys.stderr)


@dataclass
class SharedOptions:
    table: Annotated[list[Path] | None, option(_DATA, _TABLE, metavar="FILE")] = None
    system: Annotated[str | None, option(_DATA, _SYSTEM, metavar="WORDS")] = None
    mix: Annotated[bool, option(_DATA, "Pool the measurements of all systems instead.", "--mix")] = False
    ranks_per_node: Annotated[int | None, option(_NODES, _RANKS_PER_NODE, metavar="N", min=1)] = None
    nics_per_node: Annotated[int | None, option(_NODES, _NICS, metavar="N", min=1)] = None
    nic_gbps: Annotated[
        float | None, option(_NODES, "A NIC's speed in Gbit/s, such as 400.", metavar="N")
    ] = None
    json: Annotated[Path | None, option(_FILES, "Save the result as JSON.", metavar="FILE")] = None
    html: Annotated[
        Path | None, option(_FILES, "Write a page with the result and charts.", metavar="FILE")
    ] = None

    def load_models(
        self, more_tables: Sequence[Path] = (), allow_several: bool = False
    ) -> list["LatencyModel"]:
        """Checks the output paths, reads the measurements, and returns a model of each chosen system."""
        from shoal.predict import EXAMPLE, LatencyModel, Topology, choose_system, matching, read_systems

        paths = [*(self.table or ()), *more_tables]
        Outputs(self.html, None, None, [], 0).check(paths or [EXAMPLE], self.json, b"shoal-prediction")
        topology = Topology(self.ranks_per_node, self.nics_per_node, self.nic_gbps)
        systems = matching(read_systems(paths or [EXAMPLE]), self.system)
        if not paths:
            note(
                "using the example table, from NVIDIA's aiconfigurator (Apache-2.0); give your own with --table"
            )
        if self.mix or not allow_several:
            systems = [choose_system(systems, None, self.mix)]
        models = [LatencyModel(system, topology) for system in systems]
        for model in models:
            self._warn_about_topology(model)
        return models

    def _warn_about_topology(self, model: "LatencyModel") -> None:
        points, size = model._system.points, model._largest_node
        if any(not point.nodes and point.ranks > size for point in points):
            note(
                f"the table records no nodes; rows of more than {size} ranks count as across nodes "
                "(--ranks-per-node)"
            )
        if self.nic_gbps and any(point.nodes > 1 if point.nodes else point.ranks > size for point in points):
            note("--nic-gbps is not used, since the rate across nodes was measured")

    def show(self, models: list["LatencyModel"], tables: list["Table"], **saved: Any) -> None:
        """Prints the tables, and writes the files that were asked for. `saved` is the content of the JSON file."""
        from shoal.report import as_text, format_prediction, table_lines

        for table in tables:
            print(as_text(table_lines(table)), end="", flush=True)
        if self.json:
            write_text(
                self.json, json.dumps({"format": "shoal-prediction", "version": 1} | saved, indent=1) + "\n"
            )
        if self.html:
            write_text(self.html, format_prediction(tables, models))
