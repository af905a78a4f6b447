"""Mooncake's own Python client. It lends memory to the store, and serves one JSON command a line.

usage: lender.py MASTER BYTES
"""

import ctypes
import itertools
import json
import sys

from mooncake.store import MooncakeDistributedStore

store = MooncakeDistributedStore()
staging = ctypes.create_string_buffer(1 << 20)


def put(key, pieces):
    """As vllm-ascend does: one value from a registered buffer for each tensor."""
    sizes = [len(piece) for piece in pieces]
    staging[: sum(sizes)] = b"".join(map(bytes, pieces))
    addresses = list(itertools.accumulate(sizes[:-1], initial=ctypes.addressof(staging)))
    return store.batch_put_from_multi_buffers([key], [addresses], [sizes])[0]


COMMANDS = {
    "put": put,
    "get": lambda key: list(store.get(key)),
    "remove": lambda key: store.remove(key, True),
}

assert store.setup("127.0.0.1", "P2PHANDSHAKE", int(sys.argv[2]), 1 << 20, "tcp", "", sys.argv[1]) == 0
assert store.register_buffer(ctypes.addressof(staging), len(staging)) == 0
print("=null", flush=True)
for line in sys.stdin:
    command, *arguments = json.loads(line)
    print("=" + json.dumps(COMMANDS[command](*arguments)), flush=True)
