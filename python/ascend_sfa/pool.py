"""The KV pool: keys, a prefix lookup that requires every shard, save and load. The types are in pool.pyi."""

from ._native import _pool

__all__ = ["Hit", "KeySpace", "Miss", "Prefix", "Store"]

Hit, KeySpace, Miss, Prefix, Store = _pool.Hit, _pool.KeySpace, _pool.Miss, _pool.Prefix, _pool.Store
