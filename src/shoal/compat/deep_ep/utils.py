"""Where Megatron and others import DeepEP's events from."""

from shoal.compat.deep_ep._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
