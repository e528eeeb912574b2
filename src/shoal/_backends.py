"""Tells torch's backends apart by name."""

NAME = "shoal"
DEVICES = ["cpu", "cuda"]  # the device types that Shoal's backend supports


def is_nccl(backend: str) -> bool:
    """Also true for variants such as nccl2, nccl-lazy and nccl-legacy."""
    return "nccl" in backend or backend == "rccl"


def queues_on_a_stream(backend: str) -> bool:
    """Such a backend takes device tensors only, returns before a call has run, and ignores tags."""
    return is_nccl(backend) or "xccl" in backend
