"""Expected values: the transformers fixtures, and the layer's formula in plain torch."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors import safe_open

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
FIXTURES = ["dsv32_small", "dsv32_real_dims", "glm_long"]


def vectors(name):
    return [json.loads(line) for line in (DATA / name).read_text().splitlines()]


def fixture(name, dtype=torch.float32):
    """One request's inputs, with transformers' `topk` and `out`."""
    with safe_open(DATA / "attention" / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        scale = float(file.metadata()["scale"])
        pool = int(file.metadata().get("index_pool", 1))
    if pool > 1:
        tensors["index_k"] = torch.cat([tensors["index_k"], tensors.pop("index_gate")], -1)
        tensors |= {"q_rope": tensors["q_nope"][..., :0], "k_rope": tensors["kv_latent"][..., :0]}
    inputs = {key: value.to(dtype) for key, value in tensors.items() if key not in ("out", "topk")}
    return SimpleNamespace(**inputs, out=tensors["out"], topk=tensors["topk"], scale=scale, pool=pool)


def random_request(tokens, seed, *, heads=4, latent=128, rope=16, topk=8, dtype=torch.float32):
    """The same for random inputs. Indexer inputs are small integers, so scores are exact in every type."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(tokens, *shape, generator=generator).to(dtype)

    def whole(*shape):
        return torch.randint(-8, 9, (tokens, *shape), generator=generator).to(dtype)

    request = SimpleNamespace(
        q_nope=normal(heads, latent),
        q_rope=normal(heads, rope),
        kv_latent=normal(latent),
        k_rope=normal(rope),
        index_q=whole(4, 32),
        index_k=whole(32),
        index_weights=whole(4),
        scale=0.1,
        pool=1,
    )
    request.topk = select(request, topk)
    request.out, _ = attend(request, request.topk)
    return request


def select(request, topk):
    logits = torch.einsum("thd,sd->ths", request.index_q.double(), request.index_k.double())
    scores = torch.einsum("th,ths->ts", request.index_weights.double(), logits.relu())
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    best, order = scores.masked_fill(future, -torch.inf).sort(descending=True, stable=True)
    chosen = order.masked_fill(best == -torch.inf, -1)[:, :topk]
    return torch.nn.functional.pad(chosen, (0, topk - chosen.shape[1]), value=-1).int()


def attend(request, topk):
    keys = torch.cat([request.kv_latent, request.k_rope], -1).double()[topk.long()]
    queries = torch.cat([request.q_nope, request.q_rope], -1).double()
    logits = torch.einsum("thd,tkd->thk", queries, keys) * request.scale
    logits = logits.masked_fill(topk[:, None] < 0, -torch.inf)
    out = torch.einsum("thk,tkd->thd", logits.softmax(-1), keys[..., : request.kv_latent.shape[-1]])
    return out.float(), logits.logsumexp(-1).float()


def quantized(values, group):
    """Symmetric int8 values, and a float32 scale for each `group` of the last axis."""
    groups = values.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return (groups / scales).round().flatten(-2).to(torch.int8), scales.squeeze(-1)


def paged(rows, table, block_size=16):
    """`rows` on the pages `table` of a cache `[pages,block_size,1,W]`. Unused floats are NaN."""
    unused = torch.nan if rows.is_floating_point() else 127
    cache = torch.full((int(table.max()) + 2, block_size, 1, rows.shape[-1]), unused, dtype=rows.dtype)
    positions = torch.arange(len(rows))
    cache[table[positions // block_size].long(), positions % block_size, 0] = rows
    return cache


def operator_arguments(request, block_size=16):
    """Both operators' arguments for a whole request, as two rows on shuffled pages."""
    tokens = len(request.q_nope)
    table = torch.randperm(-(-tokens // block_size), generator=torch.Generator().manual_seed(0)).int() + 1
    ends = torch.tensor([tokens // 3, tokens], dtype=torch.int32)
    rows = {"block_table": table.repeat(2, 1), "cum_query_lens": ends, "seq_lens": ends.clone()}
    indexer = {
        "q": request.index_q,
        "weights": request.index_weights,
        "key_cache": paged(request.index_k, table, block_size),
        "topk": request.topk.shape[1],
    }
    attention = {
        "q_nope": request.q_nope,
        "q_rope": request.q_rope,
        "latent_cache": paged(request.kv_latent, table, block_size),
        "rope_cache": paged(request.k_rope, table, block_size),
        "topk_indices": request.topk[:, None],
        "scale": request.scale,
    }
    return indexer | rows, attention | rows


def assert_same_selection(actual, expected):
    actual = torch.as_tensor(actual).reshape(expected.shape)
    assert torch.equal(actual >= 0, expected >= 0), "valid entries come first"
    assert torch.equal(actual.sort().values, expected.sort().values)


def assert_same_output(actual, expected):
    """Within the rounding of `actual`'s type."""
    actual = torch.as_tensor(actual)
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)
