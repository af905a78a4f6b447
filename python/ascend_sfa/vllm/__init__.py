"""The vLLM plugin. vLLM calls `register` in each of its processes; `ASCEND_SFA_ENABLE=1` turns it on."""

from functools import cache
from typing import Any

from . import _settings

__all__ = ["register"]

_SFA_BACKEND = "vllm_ascend.attention.sfa_v1.AscendSFABackend"


def register() -> None:
    """Hooks into vllm-ascend if the switch is on. Otherwise it imports and changes nothing."""
    if _settings.enabled():
        _settings.check_versions()
        _settings.routing()
        _hook_platform()


@cache
def _hook_platform() -> None:
    """Defers the rest until a worker builds its model.

    Plugins load before vllm-ascend's worker patches. An attention module imported now would keep the
    unpatched names, and the processes that run no model would pay for the import.
    """
    from vllm_ascend.platform import NPUPlatform

    stock = NPUPlatform.get_attn_backend_cls.__func__

    def get_attn_backend_cls(platform: type, *args: Any, **kwargs: Any) -> Any:
        backend = stock(platform, *args, **kwargs)
        if backend == _SFA_BACKEND:
            from . import _hooks

            _hooks.install()
        return backend

    NPUPlatform.get_attn_backend_cls = classmethod(get_attn_backend_cls)
