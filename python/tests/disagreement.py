"""Ranks that disagree, for any communicator. `connect(topology)` gives this rank's end."""

import pytest
import torch
from oracle import random_request
from serving import Rank, config_for

from ascend_sfa import CollectiveError, Topology

REQUEST = random_request(60, 0)
TOPOLOGY = Topology(2, 2, 4, block_size=4)
ODD_RANK = 2


def assert_forward_names(difference, served, step):
    cache = served.new_cache()
    _, inputs = served.load(step)
    with pytest.raises(CollectiveError, match=rf"ranks 0 and {ODD_RANK} differ in {difference}"):
        served.layer.forward(**inputs, cache=cache)
    assert all(plane.isnan().all() for plane in cache.main if plane.is_floating_point())


def other_batches_are_named_and_the_next_step_works(rank, connect):
    served = Rank(REQUEST, config_for(REQUEST, TOPOLOGY), rank, connect(TOPOLOGY), threads=1)
    for usual, odd, difference in [
        (
            [(0, 9), (0, 9)],
            [(0, 9), (0, 10)],
            r"the step's batch \(2 requests with 18 tokens, against 2 with 19",
        ),
        # Every collective of these two would have the same size.
        ([(57, 1), (58, 1)], [(58, 1), (57, 1)], r"the step's batch \(its lengths"),
    ]:
        assert_forward_names(difference, served, odd if rank == ODD_RANK else usual)
        served.serve()


def other_configurations_are_named(rank, connect):
    for field, request, options in [
        ("dtype", random_request(60, 0, dtype=torch.bfloat16), {}),
        ("shape", random_request(60, 0, topk=16), {}),
        ("kv_cache", REQUEST, {"kv_cache": "int8"}),
        ("routing", REQUEST, {"routes": "gather"}),
        ("token_split", REQUEST, {"token_split": "on"}),
        ("check_steps", REQUEST, {"check_steps": False}),
        ("topology", REQUEST, {"topology": Topology(2, 2, 4, block_size=4, interleave=1)}),
    ]:
        if rank != ODD_RANK:
            request, options = REQUEST, {}
        config = config_for(request, **{"topology": TOPOLOGY} | options)
        served = Rank(request, config, rank, connect(config.topology), threads=1)
        assert_forward_names(rf"the configuration \({field}", served, served.steps[0])
