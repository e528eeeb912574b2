"""Writes traces of jobs that never ran."""

import json
import time

from shoal.trace._format import BLOCKS, DONE, FORMAT, VERSION, as_ranges, channel_of
from shoal.trace.record._writer import TraceWriter


class Written:
    """Writes one rank's trace. `groups` has the members of each group, by the group's name."""

    def __init__(self, folder, rank, size, groups=None, backend="gloo", **header):
        self.stem, self.clock = (
            folder / f"rank{rank}-elsewhere-{header.get('pid', 1000 + rank)}",
            time.time_ns(),
        )
        place = {
            "rank": rank,
            "size": size,
            "host": "elsewhere",
            "pid": 1000 + rank,
            "started_ns": self.clock,
        }
        self.writer = TraceWriter(
            self.stem, {"format": FORMAT, "version": VERSION, "run": "", "restart": 0} | place | header
        )
        for name, members in (groups or {"world": range(size)}).items():
            self.writer.add_group(
                {"group": name, "name": name, "members": as_ranges(members), "backend": backend}
            )

    def next_position(self, channel):
        self.writer.counters[channel] = self.writer.counters.get(channel, 0) + 1
        return self.writer.counters[channel] - 1

    def call(self, operation, group="world", state=BLOCKS | DONE, position=-1, ref=-1, line=1, **fields):
        """Returns the event's serial number and the call's position on its channel."""
        channel = channel_of(operation, group, fields.get("peer", 0), fields.get("tag", 0))
        if channel and fields.get("role") != "wait" and fields.get("peer") != -1:
            position = self.next_position(channel)
        call = self.writer.define(
            {"operation": operation, "group": group, "site": ["job.py", line, "main"]} | fields
        )
        return self.writer.append(call, position, ref, state), position

    def status(self, **fields):
        self.stem.with_suffix(".status").write_text(json.dumps({"time_ns": time.time_ns()} | fields))
        self.writer.close()

    def finish(self):
        self.status(ending={})

    def stand_still(self, threads=({"number": 0},)):
        threads = [{"name": "a thread", "frames": [["job.py", 99, "main"]]} | thread for thread in threads]
        self.status(events=self.writer.serial, threads=threads)
