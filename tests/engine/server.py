"""A client of `vllm serve` on loopback."""

import json
import pickle
import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import offline
from reference import Answer

FLAGS = """
--host 127.0.0.1 --skip-tokenizer-init --dtype float32 --max-model-len 2048 --max-num-seqs 4
--max-num-batched-tokens 256 --enable-prompt-tokens-details --worker-extension-cls server.Reporter
""".split()  # noqa: SIM905
# Opens /collective_rpc, through which the workers are asked for their reports.
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1"}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Reporter:
    """Becomes part of each worker. With data parallelism the server returns only one engine's answers."""

    def save_report(self, folder):
        name = f"{self.parallel_config.data_parallel_index}-{self.rank}.report"
        Path(folder, name).write_bytes(pickle.dumps(offline.report(self)))


class Client:
    def __init__(self, folder):
        """`folder` holds the checkpoint."""
        self._folder = Path(folder)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]

    def serve_arguments(self):
        return ["serve", str(self._folder), "--port", str(self._port), *FLAGS]

    def _request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        url = f"http://127.0.0.1:{self._port}{path}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        with _OPENER.open(request, timeout=offline.TIMEOUT_S) as reply:
            return reply.read()

    def wait_until_healthy(self, is_running):
        deadline = time.monotonic() + offline.TIMEOUT_S
        while True:
            assert is_running(), "the server has ended"
            assert time.monotonic() < deadline, "the server did not start"
            try:
                return self._request("/health")
            except OSError:
                time.sleep(1)

    def _complete(self, prompt, count):
        body = {
            "prompt": prompt,
            "max_tokens": count,
            "temperature": 0,
            "logprobs": 3,
            "ignore_eos": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        reply = json.loads(self._request("/v1/completions", body))
        (choice,) = reply["choices"]
        logprobs = [
            {int(token.removeprefix("token_id:")): value for token, value in step.items()}
            for step in choice["logprobs"]["top_logprobs"]
        ]
        cached_tokens = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Answer(prompt, choice["token_ids"], logprobs, cached_tokens)

    def generate(self, workload):
        with ThreadPoolExecutor() as pool:
            return [
                answer
                for requests in workload
                for answer in pool.map(lambda request: self._complete(*request), requests)
            ]

    def reports(self):
        self._request("/collective_rpc", {"method": "save_report", "args": [str(self._folder)]})
        return [pickle.loads(path.read_bytes()) for path in sorted(self._folder.glob("*.report"))]
