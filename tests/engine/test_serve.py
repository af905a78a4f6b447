"""`vllm serve`, with requests over HTTP."""

import os
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import checkpoints
import offline
import server
import workloads
from forking import Fork
from reference import assert_matches

WITH_ENGINE = Path(__file__).parents[2] / "scripts/with-engine"


@contextmanager
def serving(start, folder):
    """`start(arguments)` runs in a fork, and must not return while the server lives."""
    client, log = server.Client(folder), folder / "log"
    try:
        with Fork(lambda: start(client.serve_arguments()), server.ENVIRONMENT, log) as fork:
            client.wait_until_healthy(fork.is_running)
            yield client
    finally:
        print(log.read_text(errors="replace"))


def test_the_documented_command_answers_with_transformers_tokens(tmp_path):
    """This one starts cold, so it also covers the entry point and the order of the imports."""
    model = checkpoints.write(checkpoints.glm(), tmp_path)
    layout = "--tensor-parallel-size 2 --prefill-context-parallel-size 2 --decode-context-parallel-size 4"

    def start(arguments):
        os.environ["PYTHONPATH"] = str(Path(__file__).parent)
        os.execv(WITH_ENGINE, [WITH_ENGINE, "vllm", *arguments, *layout.split(), "--enforce-eager"])

    with serving(start, tmp_path) as client:
        for answer in client.generate(workloads.decodes()):
            assert_matches(model, answer)
        reports = client.reports()
    assert len(reports) == 4
    offline.assert_our_core_ran(reports)
    assert re.search(
        r"ascend-sfa has reserved .* on cpu \(AVX", (tmp_path / "log").read_text(errors="replace")
    )


def test_data_parallel_ranks_serve_and_idle(tmp_path):
    """The experts span both engines, so an idle one runs dummy steps, eagerly and in graphs."""
    model = checkpoints.write(checkpoints.glm_moe(), tmp_path)
    flags = """
    --tensor-parallel-size 2 --decode-context-parallel-size 2 --kv-cache-memory-bytes 33554432
    --data-parallel-size 2 --data-parallel-address 127.0.0.1 --api-server-count 1
    --compilation-config {"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY","cudagraph_capture_sizes":[4]}
    """

    def start(arguments):
        from vllm.entrypoints.cli.main import main

        sys.argv = ["vllm", *arguments, *flags.split()]
        main()

    with serving(start, tmp_path) as client:
        for answer in client.generate([[(workloads.text(40), 3)], *workloads.decodes()]):
            assert_matches(model, answer)
        reports = client.reports()
    assert len(reports) == 4
    offline.assert_our_core_ran(reports)
    assert all(rank.count("replay") for rank in reports)
