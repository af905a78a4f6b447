"""Tells a real difference between the two cores from ties and rounding. It works on the host."""

from typing import Any, NamedTuple

import torch

# Shares of a result's size. A 16-bit kernel rounds its intermediate values, so it gets a few last places.
_SCORE_TOLERANCE = {torch.float32: 1e-4}
_SCORE_TOLERANCE_16_BITS = 2**-7
_OUTPUT_TOLERANCE = {torch.float32: 1e-3}
_OUTPUT_TOLERANCE_16_BITS = 2**-5
_PAIRS_AT_ONCE = 1024


class Mismatch(NamedTuple):
    token: int
    description: str


class IndexerInputs(NamedTuple):
    """What both cores selected from. Keys that are int8 have their scales as a second tensor of `cache`."""

    q: Any
    """`[T,Hi,Di]`."""
    q_scale: Any
    """`[T,Hi]`, or None."""
    weights: Any
    cache: Any
    block_table: Any
    token_rows: Any
    """Each token's row of the table."""
    positions: Any

    def scores(self, tokens: Any, keys: Any) -> tuple[Any, Any]:
        """The float32 score of each (token, key position), and the size of the terms that it sums."""
        device, page_size = self.q.device, self.cache[0].shape[1]
        rows = self.token_rows[tokens].to(device)
        tokens, keys = tokens.to(device), keys.to(device)
        pages = self.block_table[rows, keys // page_size].long()
        key, *key_scale = (plane[pages, keys % page_size, 0].cpu().float() for plane in self.cache)
        dots = torch.einsum("nhd,nd->nh", self.q[tokens].cpu().float(), key)
        if self.q_scale is not None:
            dots *= self.q_scale[tokens].cpu().float() * key_scale[0]
        weights = self.weights[tokens].cpu().float()
        return (weights * dots.relu()).sum(-1), (weights * dots).abs().sum(-1)


def _missing_from(other: Any, rows: Any) -> Any:
    """Which keys of `rows` are not in the same row of `other`. Both are sorted."""
    places = torch.searchsorted(other, rows).clamp(max=other.shape[1] - 1)
    return (rows >= 0) & (other.gather(1, places) != rows)


def compare_selections(ours: Any, stock: Any, inputs: IndexerInputs) -> tuple[int, int, Mismatch | None]:
    """Returns how many keys both cores selected, how many the stock one did, and the first real difference.

    Two right selections differ only in keys that tie for the last place, so those must all score the same.
    """
    count = len(inputs.positions)
    ours, stock = (topk[:count].cpu().flatten(1).sort().values for topk in (ours, stock))
    only_ours = _missing_from(stock, ours)
    only_stock = _missing_from(ours, stock)
    selected = int((stock >= 0).sum())
    common = selected - int(only_stock.sum())

    last_key = torch.maximum(ours[:, -1], stock[:, -1])
    malformed = (last_key > inputs.positions) | (only_ours.sum(1) != only_stock.sum(1))
    malformed |= (ours >= 0).sum(1) != (stock >= 0).sum(1)
    if malformed.any():
        description = "the selections differ in size, repeat a key, or hold a key after the query"
        return common, selected, Mismatch(int(malformed.nonzero()[0]), description)

    differs = torch.cat([only_ours, only_stock], 1)
    tokens = differs.nonzero()[:, 0]
    if not len(tokens):
        return common, selected, None
    keys = torch.cat([ours, stock], 1)[differs].long()
    chunks = zip(tokens.split(_PAIRS_AT_ONCE), keys.split(_PAIRS_AT_ONCE), strict=True)
    scores, sizes = map(torch.cat, zip(*(inputs.scores(*chunk) for chunk in chunks), strict=True))

    def largest(values: Any) -> Any:
        return torch.zeros(count).scatter_reduce(0, tokens, values, "amax", include_self=False)

    spread = largest(scores) + largest(-scores)
    tolerance = _SCORE_TOLERANCE.get(inputs.q.dtype, _SCORE_TOLERANCE_16_BITS)
    wrong = ~(spread <= tolerance * largest(sizes))
    if not wrong.any():
        return common, selected, None
    token = int(wrong.nonzero()[0])
    description = (
        f"only ours selected the keys {ours[token][only_ours[token]][:4].tolist()} and only the stock core "
        f"{stock[token][only_stock[token]][:4].tolist()}, whose scores lie {spread[token]:.3g} apart"
    )
    return common, selected, Mismatch(token, description)


def compare_outputs(ours: Any, stock: Any) -> tuple[float, Mismatch | None]:
    """Returns the largest error, as a share of its token's largest value, and the first that is too large."""
    tolerance = _OUTPUT_TOLERANCE.get(ours.dtype, _OUTPUT_TOLERANCE_16_BITS)
    ours, stock = (out.cpu().float().flatten(1) for out in (ours, stock))
    errors = (ours - stock).abs().amax(1) / stock.abs().amax(1).clamp(min=torch.finfo().tiny)
    wrong = ~(errors <= tolerance)
    if not wrong.any():
        return float(errors.max()), None
    token = int(wrong.nonzero()[0])
    description = (
        f"the outputs differ by {errors[token]:.3g} of their size, and rounding explains {tolerance:.3g}"
    )
    return float(errors.max()), Mismatch(token, description)
