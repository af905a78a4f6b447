"""Requests as (prompt, new tokens). A workload is a list of groups, each of which is submitted at once.

`span` is the tokens of one block id: 128 for each DCP rank.
"""

import random


def text(length, seed=None):
    generator = random.Random(length if seed is None else seed)
    return [generator.randrange(3, 256) for _ in range(length)]


def mixed():
    """Chunked prefills beside decodes, a last chunk of one token, and more requests than slots.

    Under PCP = 2, a prompt of 5 tokens is replicated and one of 7 is split.
    """
    return [[(text(257), 2)], [(text(n), 2 + n % 3) for n in (40, 520, 1, 127, 7, 5)]]


def prefix_hits(span):
    """The second group finds its first block in the cache. One of its prompts has a single token left."""
    stem = text(span + 9)
    return [[(stem, 1)], [(stem[:span] + text(7), 2), (stem[: span + 1], 2), (stem + text(90), 2)]]


def outgrowing(span):
    """Three requests that each come to need a second block."""
    return [[(text(span - 2 - n), 6) for n in range(3)]]


def decodes():
    """Requests that end at different steps. One crosses from the first DCP rank's page into the second's."""
    return [[(text(126), 7), (text(50), 3), (text(2), 5)]]
