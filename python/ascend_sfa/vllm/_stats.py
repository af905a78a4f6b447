"""How often each attention core has run in this process."""

CALLS = {"select": 0, "attend": 0, "stock_select": 0, "stock_attend": 0}


def stats() -> dict[str, int]:
    """How often the target model's attention layers have called each core in this worker since start-up.

    `select` and `attend` are ascend-sfa's, and `stock_select` and `stock_attend` are vllm-ascend's. Graph
    replays and draft layers are not counted, and with the plugin off nothing is.
    """
    return dict(CALLS)
