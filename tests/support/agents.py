"""Agents in real processes, introduced through the ranks' store."""

import os
import signal
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from shoal.p2p import Agent
from support.ranks import FABRICS, PLAIN_LINKS

LINKS = (*PLAIN_LINKS, "two copies", *FABRICS)
every_link = pytest.mark.parametrize("link", LINKS)


def noise(size, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def publish(place, agent, key=None):
    place.post(key or f"agent{place.rank}", agent.metadata().hex())


def add(place, agent, key):
    return agent.add_peer(bytes.fromhex(place.read(key if isinstance(key, str) else f"agent{key}")))


def serving(place, memory, **options):
    """An agent that offers `memory` under that name, and its region."""
    agent = Agent(f"agent{place.rank}", timeout=30, **options)
    region = agent.register(memory, "memory", writable=True)
    place.post(f"pid{place.rank}", os.getpid())
    publish(place, agent)
    return agent, region


def collect(agent, count):
    found = []
    while len(found) < count:
        more = agent.notifications(30)
        assert more, "a notification is missing"
        found += more
    return found


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)
    return result


@contextmanager
def stopped(place, rank):
    process = psutil.Process(int(place.read(f"pid{rank}")))
    process.send_signal(signal.SIGSTOP)
    eventually(lambda: all(psutil.Process(thread.id).status() == "stopped" for thread in process.threads()))
    try:
        yield process
    finally:
        if process.is_running():
            process.send_signal(signal.SIGCONT)
