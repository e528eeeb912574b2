"""Two real vLLM servers, for prefill and for decode, with NixlConnector on Shoal."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from support.commands import free_port

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
    pytest.mark.timeout(900),
]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "Ada keeps the key of the blue shed under the third flower pot, and the key of the red shed in her boot. "
    * 4
    + "To open the blue shed, you should look",
]
# vLLM's CPU platform wants a Triton for CPUs, which is not on PyPI. The interpreter runs the same kernels.
ON_THE_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
ON_LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class Server:
    def __init__(self, stack, log, role):
        self.log, self.port = log, free_port()
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, "--host=127.0.0.1"]
        command += [f"--port={self.port}", "--enforce-eager", "--dtype=float32", "--no-enable-prefix-caching"]
        command += [
            "--max-model-len=512",
            "--max-num-batched-tokens=512",
            "--max-num-seqs=2",
            "--block-size=32",
        ]
        environment = os.environ | ON_THE_CPU | ON_LOOPBACK
        if role:
            connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
            command += ["--kv-transfer-config", json.dumps(connector)]
            environment |= {
                "SHOAL_REPLACE": "nixl",
                "SHOAL_DEBUG": "1",
                "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            }
        file = stack.enter_context(log.open("w"))
        self.process = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        )
        stack.callback(self.kill)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ask(self, path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = Request(f"http://127.0.0.1:{self.port}/{path}", data, headers)
        with build_opener(ProxyHandler({})).open(request, timeout=60) as answer:
            return answer.read().decode()

    def wait_until_ready(self):
        while True:
            assert self.process.poll() is None, self.log.read_text()[-4000:]
            with suppress(OSError):
                return self.ask("health")
            time.sleep(1)

    def complete(self, prompt, tokens=12, **more):
        body = {
            "model": MODEL,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "return_token_ids": True,
        }
        return json.loads(self.ask("v1/completions", body | more))

    def tokens(self, prompt, **more):
        return self.complete(prompt, **more)["choices"][0]["token_ids"]

    def prefill(self, prompt):
        """Returns what a router passes on to the decode server."""
        return self.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})["kv_transfer_params"]

    def metric(self, name):
        return float(re.search(rf"^vllm:{name}\S* (\S+)", self.ask("metrics"), re.MULTILINE)[1])


def test_two_servers_give_the_tokens_of_one_and_decode_outlives_prefill(tmp_path):
    with ExitStack() as stack:
        roles = None, "kv_producer", "kv_consumer"
        alone, prefill, decode = servers = [Server(stack, tmp_path / f"{role}.log", role) for role in roles]
        for server in servers:
            server.wait_until_ready()
        expected = [alone.tokens(prompt) for prompt in PROMPTS]
        assert [
            decode.tokens(prompt, kv_transfer_params=prefill.prefill(prompt)) for prompt in PROMPTS
        ] == expected
        assert (
            decode.metric("nixl_bytes_transferred_sum") > 100 * 30 * 2 * 192 * 4
        )  # the keys and values of 100 tokens
        assert "shoal: agent" in decode.log.read_text()

        orphan = prefill.prefill(PROMPTS[1])
        prefill.kill()
        start = time.monotonic()
        with pytest.raises(HTTPError, match="500"):
            decode.tokens(PROMPTS[1], kv_transfer_params=orphan)
        assert time.monotonic() - start < 10
        assert "nixlRemoteDisconnectError" in decode.log.read_text()
        assert decode.tokens(PROMPTS[0]) == expected[0]
