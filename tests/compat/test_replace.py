"""SHOAL_REPLACE=nixl,deep_ep, in processes that start with the variable."""

import sys
import textwrap

import pytest

from support.commands import python, run


@pytest.fixture
def originals(tmp_path):
    """A folder with stand-ins for an old NIXL and for DeepEP."""
    for package in ("nixl", "deep_ep"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("IS_ORIGINAL = True")
        (tmp_path / package / "other.py").touch()
    (info := tmp_path / "nixl-0.3.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: nixl\nVersion: 0.3.0\n")
    (info / "top_level.txt").write_text("nixl")
    return str(tmp_path)


def output_of(command, **environment):
    result = run(command, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("first", ["pass", "import torch"])
def test_the_names_mean_shoal_over_the_originals_and_in_spawned_workers(originals, tmp_path, first):
    script = f"""
        import importlib.metadata, importlib.util, multiprocessing
        {first}

        def check():
            assert all(map(importlib.util.find_spec, ["nixl", "nixl._api", "nixl_rocm._bindings", "deep_ep.utils"]))
            assert not importlib.util.find_spec("nixl.other")
            import deep_ep, nixl, nixl_rocm._api, shoal.compat.deep_ep
            from deep_ep.utils import EventHandle, EventOverlap
            from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t
            from nixl._bindings import nixlCancelledError, nixlRemoteDisconnectError, nixlXferTelemetry

            assert nixl.nixl_agent is nixl._api.nixl_agent is nixl_rocm._api.nixl_agent
            assert (deep_ep.Buffer, deep_ep.utils.EventHandle) == (shoal.compat.deep_ep.Buffer, EventHandle)
            owner = importlib.metadata.packages_distributions()["nixl"][0]
            print(nixl_agent.__module__, importlib.metadata.version(owner), importlib.metadata.version("deep-ep"))

        if __name__ == "__main__":
            (worker := multiprocessing.get_context("spawn").Process(target=check)).start()
            worker.join()
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    found = output_of(
        [sys.executable, tmp_path / "script.py"], SHOAL_REPLACE=" NIXL, deep_ep", PYTHONPATH=originals
    )
    assert found == "shoal.compat.nixl._replacement 1.5.2 2.1.0\n"


@pytest.mark.parametrize(
    ("value", "expected"), [("", "True True False"), ("gloo", "True True True"), ("nixl", "False True True")]
)
def test_only_what_is_named_changes_and_the_start_imports_little(originals, value, expected):
    code = """
        import importlib.metadata, sys
        assert not {"numpy", "torch", "shoal.compat"} & set(sys.modules)
        has_shoal = "shoal" in sys.modules
        import deep_ep, nixl
        print(hasattr(nixl, "IS_ORIGINAL"), hasattr(deep_ep, "IS_ORIGINAL"), has_shoal)
        # This is how pip looks.
        print(*(each.version for each in importlib.metadata.distributions(name="nixl", path=sys.path)))
    """
    lines = output_of(python(code), SHOAL_REPLACE=value, PYTHONPATH=originals).splitlines()
    assert (lines[0], lines[1].split()[0]) == (expected, "0.3.0")


def test_a_wrong_value_is_reported_and_python_goes_on():
    result = run(python("print('hello')"), SHOAL_REPLACE="nixel")
    assert (result.returncode, result.stdout) == (0, "hello\n")
    assert result.stderr == "shoal: SHOAL_REPLACE=nixel is not valid; choose from gloo, nixl, deep_ep\n"


def test_a_program_may_set_the_variable_before_it_imports_torch_and_gloo_stays_gloo():
    code = """
        import os
        os.environ["SHOAL_REPLACE"] = "deep_ep"
        import torch, torch.distributed as dist, deep_ep
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__, deep_ep.Buffer(None).group_size)
    """
    assert output_of(python(code), GLOO_SOCKET_IFNAME="lo").endswith("ProcessGroupGloo 1\n")


def test_a_failed_transfer_raises_as_in_nixl():
    code = """
        import time, numpy as np, nixl

        target, initiator, memory = nixl.nixl_agent("target"), nixl.nixl_agent("initiator"), np.ones((3, 8))
        own, *theirs = (
            agent.register_memory([(row.ctypes.data, 64, 0, "")], "DRAM")
            for agent, row in zip((initiator, target, target), memory)
        )
        name = initiator.add_remote_agent(target.get_agent_metadata())
        handles = [initiator.initialize_xfer("READ", own.trim(), each.trim(), name) for each in theirs]
        for handle, fault in zip(handles, (lambda: target.deregister_memory(theirs[0]), target.agent.close)):
            fault()
            try:
                initiator.transfer(handle)
                while initiator.check_xfer_state(handle) == "PROC":
                    time.sleep(0.001)
            except Exception as error:
                print(type(error).__name__, initiator.check_remote_metadata(name))
            initiator.release_xfer_handle(handle)
    """
    assert (
        output_of(python(code), SHOAL_REPLACE="nixl")
        == "nixlBackendError True\nnixlRemoteDisconnectError False\n"
    )
