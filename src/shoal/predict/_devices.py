"""The memory and speed of well-known GPUs, which `shoal predict plan` uses as defaults."""

import re
from typing import NamedTuple

# Large training runs reach about this fraction of the data sheet's dense 16-bit FLOP/s.
TYPICAL_UTILISATION = 0.45


class Device(NamedTuple):
    memory_bytes: int
    peak_flops: float


# The memory in GB and the peak TFLOP/s of the SXM variants. The PCIe and NVL variants differ.
_KNOWN = {
    "gb200": (186, 2500),
    "b200": (180, 2250),
    "h200": (141, 989),
    "h100": (80, 989),
    "a100": (80, 312),
    "l40s": (48, 362),
    "v100": (16, 125),
}


def known_device(name: str) -> Device | None:
    words = re.split(r"[^a-z0-9]+", name.lower())
    if "pcie" in words or "nvl" in words or not (found := [_KNOWN[word] for word in words if word in _KNOWN]):
        return None
    stated_gb = [int(word[:-2]) for word in words if re.fullmatch(r"\d{1,4}gb", word)]
    return Device((stated_gb or found[0])[0] * 10**9, found[0][1] * 1e12)
