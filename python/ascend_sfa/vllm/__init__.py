"""The vLLM plugin. vLLM calls `register` in each of its processes; `ASCEND_SFA_ENABLE=1` turns it on."""

from functools import cache
from typing import Any

from . import _settings
from ._stats import stats

__all__ = ["register", "stats"]

_SFA_BACKEND = "vllm_ascend.attention.sfa_v1.AscendSFABackend"


def register() -> None:
    """Hooks into vllm-ascend if the switch is on. Otherwise it imports and changes nothing."""
    if _settings.enabled():
        _settings.check_versions()
        _settings.read()
        _hook_platform()


@cache
def _hook_platform() -> None:
    """Defers the rest until a worker builds its model.

    Plugins load before vllm-ascend's worker patches. An attention module imported now would keep the
    unpatched names, and the processes that run no model would pay for the import.
    """
    from vllm_ascend.platform import NPUPlatform

    stock_backend = NPUPlatform.get_attn_backend_cls.__func__
    stock_block_size = NPUPlatform.update_block_size_for_backend.__func__

    def get_attn_backend_cls(platform: type, *args: Any, **kwargs: Any) -> Any:
        from vllm.config import get_current_vllm_config_or_none

        from . import _modes

        backend = stock_backend(platform, *args, **kwargs)
        if backend == _SFA_BACKEND:
            from . import _hooks

            _hooks.install()
        elif (config := get_current_vllm_config_or_none()) is not None:
            _modes.warn_if_left_to_stock(config)
        return backend

    def update_block_size_for_backend(platform: type, vllm_config: Any) -> None:
        """Every worker calls this once its model is built. DeepSeek-V4's layers never ask for a backend."""
        from . import _modes

        _modes.warn_if_left_to_stock(vllm_config)
        stock_block_size(platform, vllm_config)

    NPUPlatform.get_attn_backend_cls = classmethod(get_attn_backend_cls)
    NPUPlatform.update_block_size_for_backend = classmethod(update_block_size_for_backend)
