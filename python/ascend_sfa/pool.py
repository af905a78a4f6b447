"""The KV pool's keys, and a prefix lookup that requires every shard. The types are in pool.pyi."""

from ._native import _pool

__all__ = ["Hit", "KeySpace", "Miss"]

Hit, KeySpace, Miss = _pool.Hit, _pool.KeySpace, _pool.Miss
