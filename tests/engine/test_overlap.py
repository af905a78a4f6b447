"""What travels while the indexer and the attention run, in the second chunk of a prompt."""

import pytest
import workloads
from checkpoints import deepseek
from offline import run

CHUNK = 128


def second_chunk(sizes, environment):
    """Rank 0's journal of the step, in a model of one layer."""

    def work(engine):
        engine.check([[(workloads.text(2 * CHUNK), 1)]])
        entries = engine.assert_our_core_ran()[0].journal
        return entries[entries.index(("end", "attention")) + 1 :]

    return run(work, deepseek(layers=1), sizes, environment, max_num_batched_tokens=CHUNK).result


def started_in(entries, stage):
    inside = entries[entries.index(("stage", stage)) : entries.index(("end", stage))]
    return [entry[1] for entry in inside if entry[0] == "start"]


def under_way_during(entries, stage):
    """The collectives that start before the stage, and are waited for after it."""
    started = {entry[1] for entry in entries[: entries.index(("stage", stage))] if entry[0] == "start"}
    return started & {entry[1] for entry in entries[entries.index(("end", stage)) :] if entry[0] == "wait"}


@pytest.mark.parametrize("sizes", [(2, 1, 2), (1, 2, 2)], ids=str)
def test_the_history_travels_behind_the_indexer(sizes):
    gather = {"ASCEND_SFA_ROUTES": "gather", "ASCEND_SFA_QUERY_SPLIT": "off", "ASCEND_SFA_TOKEN_SPLIT": "off"}
    entries = second_chunk(sizes, gather)
    (history,) = started_in(entries, "send_history")
    assert history in under_way_during(entries, "select")
    # Only PCP gathers the output projection's weights.
    assert bool(under_way_during(entries, "attention")) == (sizes[1] > 1)


def test_the_queries_of_a_token_split_travel_behind_the_indexer():
    entries = second_chunk((2, 1, 1), {"ASCEND_SFA_TOKEN_SPLIT": "on", "ASCEND_SFA_QUERY_SPLIT": "off"})
    assert started_in(entries, "send_queries")
    assert set(started_in(entries, "send_queries")) <= under_way_during(entries, "select")
