"""Mooncake's own Python client. It lends memory to the store, and serves one JSON command a line.

usage: lender.py MASTER BYTES PROTOCOL TENANT
"""

import ctypes
import itertools
import json
import sys

from mooncake.store import MooncakeDistributedStore

STAGING_BYTES = 1 << 20
master, lent_bytes, protocol, tenant = sys.argv[1:]

# As a vllm-ascend worker does, it sets its NPU first. Mooncake has loaded the stand-in for CANN already.
cann = ctypes.CDLL("libascendcl.so")
staging = ctypes.c_void_p()
assert cann.aclrtSetDevice(0) == 0
assert cann.aclrtMallocHost(ctypes.byref(staging), ctypes.c_size_t(STAGING_BYTES)) == 0
store = MooncakeDistributedStore()


def put(key, pieces):
    """As vllm-ascend does: one value from a registered buffer for each tensor."""
    sizes = [len(piece) for piece in pieces]
    assert sum(sizes) <= STAGING_BYTES
    ctypes.memmove(staging, b"".join(map(bytes, pieces)), sum(sizes))
    addresses = list(itertools.accumulate(sizes[:-1], initial=staging.value))
    return store.batch_put_from_multi_buffers([key], [addresses], [sizes])[0]


COMMANDS = {
    "put": put,
    "get": lambda key: list(store.get(key)),
    "remove": lambda key: store.remove(key, True),
    "clear": lambda: store.remove_all(True),
    "in_memory": lambda key: any(replica.is_memory_replica() for replica in store.get_replica_desc(key)),
    "on_disk": lambda key: any(replica.is_disk_replica() for replica in store.get_replica_desc(key)),
}

setup = ("127.0.0.1", "P2PHANDSHAKE", int(lent_bytes), STAGING_BYTES, protocol, "", master)
assert store.setup(*setup, tenant_id=tenant) == 0
assert store.register_buffer(staging.value, STAGING_BYTES) == 0
print("=null", flush=True)
for line in sys.stdin:
    command, *arguments = json.loads(line)
    print("=" + json.dumps(COMMANDS[command](*arguments)), flush=True)
