"""Drives one rank's layer through a trace of steps, and checks every token that it holds."""

from concurrent.futures import ThreadPoolExecutor

import torch
from oracle import assert_same_output, assert_same_selection

from ascend_sfa import AttentionShape, Batch, Layer, LayerConfig, Limits, Planner, local_communicators

LIMITS = Limits(max_tokens=2048, max_requests=4, max_model_len=2048, speculative_tokens=2)
INPUTS = ("q_nope", "q_rope", "kv_latent", "k_rope", "index_q", "index_k", "index_weights")
DECODES = 3


def config_for(request, topology, **options):
    _, heads, latent_dim = request.q_nope.shape
    _, index_heads, index_dim = request.index_q.shape
    shape = AttentionShape(
        heads=heads,
        latent_dim=latent_dim,
        rope_dim=request.k_rope.shape[1],
        index_heads=index_heads,
        index_dim=index_dim,
        topk=request.topk.shape[1] + 1 - request.pool,
        scale=request.scale,
        index_pool=request.pool,
    )
    return LayerConfig(topology, shape, request.q_nope.dtype, LIMITS, **options)


def trace(tokens):
    """Two copies of a request, in steps of `(computed, scheduled)`: prefill, mixed, idle and decode."""
    prompt, half = tokens - DECODES, tokens // 2
    return [
        [(0, half), (0, 0)],
        [(half, prompt - half), (0, 5)],
        [(prompt, 1), (5, prompt - 7)],
        [(prompt + 1, 0), (prompt - 2, 0)],
        [(prompt + 1, 1), (prompt - 2, 2)],
        [(prompt + 2, 1), (prompt, 2)],
    ]


class Rank:
    """A layer and its planner, serving two copies of `request` on different blocks."""

    def __init__(self, request, config, rank=0, communicator=None, **options):
        self.request, self.config, self.rank = request, config, rank
        self.layer = Layer(config, rank, communicator, **options)
        self.planner = Planner(config.topology, config.limits, rank)
        self.place = config.topology.coordinates(rank)
        share = config.shape.heads // config.topology.tp
        self.heads = slice(self.place.tp * share, (self.place.tp + 1) * share)
        self.tokens = len(request.q_nope)
        self.num_blocks = 2 * -(-self.tokens // config.topology.block_tokens)
        self.steps = trace(self.tokens)

    def new_cache(self, **options):
        cache = self.layer.allocate_cache(self.num_blocks, **options)
        for plane in map(torch.as_tensor, (*cache.main, *cache.indexer)):
            plane.fill_(torch.nan if plane.is_floating_point() else 127)
        return cache

    def batch(self, step, **options):
        blocks = list(reversed(range(self.num_blocks)))
        computed, scheduled = zip(*step, strict=True)
        return Batch(computed, scheduled, [self.tokens - DECODES] * 2, [blocks[::2], blocks[1::2]], **options)

    def plan(self, step, **options):
        """Returns the positions of this rank's tokens and their inputs, which padding follows as NaN."""
        self.planner.split(self.batch(step, **options))
        rows = self.planner.rows(self.place.pcp).tolist()
        positions = torch.tensor(
            [x for _, start, n in rows for x in range(start, start + n)], dtype=torch.long
        )
        inputs = {}
        for name in INPUTS:
            real = getattr(self.request, name)[positions]
            padding = real.new_full((self.planner.num_tokens - len(real), *real.shape[1:]), torch.nan)
            inputs[name] = torch.cat([real, padding])
        return positions, inputs | {name: inputs[name][:, self.heads] for name in ("q_nope", "q_rope")}

    def load(self, step, **options):
        planned = self.plan(step, **options)
        self.layer.load(self.planner)
        return planned

    def check(self, positions, out, topk):
        real = len(positions)
        assert_same_selection(topk[:real], self.request.topk[positions])
        assert_same_output(out[:real], self.request.out[positions, self.heads])
        assert (out[real:] == 0).all()
        assert (topk[real:] == -1).all()

    def serve(self, steps=None, cache=None):
        cache = cache or self.new_cache()
        for step in self.steps if steps is None else steps:
            positions, inputs = self.load(step)
            self.check(positions, *self.layer.forward(**inputs, cache=cache))
        return cache


def on_every_rank(request, config, work):
    """Runs `work` on each rank, a thread each."""
    communicators = local_communicators(config.topology, timeout=30)
    ranks = [Rank(request, config, each.rank, each, threads=1) for each in communicators]
    with ThreadPoolExecutor(len(ranks)) as pool:
        futures = [pool.submit(work, rank) for rank in ranks]
    # The first failure is the cause; the other ranks only timed out.
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: "collective" in str(error))
    return [future.result() for future in futures]
