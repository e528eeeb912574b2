import os
import signal

import psutil
import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("SHOAL_", "MASTER_"))]:
    del os.environ[name]
# Ranks are forked, and OpenMP's threads would not survive that.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
# A shell's background job ignores Ctrl-C, and would pass that on to the programs that are tested with it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def no_process_is_left():
    yield
    assert [child.cmdline() for child in psutil.Process().children(recursive=True)] == []
