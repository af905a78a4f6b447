"""The plugin's environment variables, and the versions that it is tested with."""

import os
import re
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from .._errors import InvalidArgumentError, UnsupportedError

SWITCH = "ASCEND_SFA_ENABLE"
TESTED_VERSIONS = {"vllm": "0.35.0", "vllm-ascend": "0.35.0rc1"}
_SIZE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


@dataclass(frozen=True)
class Settings:
    layer_options: dict[str, Any]
    """Keyword arguments of `LayerConfig`."""
    verified_steps: int
    shards_indexer: bool


def _choice(variable: str, *choices: str) -> str:
    """The variable's value. The first choice is the default."""
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise InvalidArgumentError(f"{variable}: must be one of {', '.join(choices)}, got {value!r}")
    return value


def _count(variable: str) -> int:
    value = os.environ.get(variable) or "0"
    if not value.isdecimal():
        raise InvalidArgumentError(f"{variable}: must be a whole number of steps, got {value!r}")
    return int(value)


def _size(variable: str) -> int | None:
    value = os.environ.get(variable)
    if not value:
        return None
    match = re.fullmatch(r"([0-9]{1,18})([kmg]?)", value.lower())
    if match is None:
        raise InvalidArgumentError(
            f"{variable}: must be a number of bytes, or one with k, m or g, got {value!r}"
        )
    return int(match[1]) * _SIZE_UNITS[match[2]]


def enabled() -> bool:
    return _choice(SWITCH, "0", "1") == "1"


def read() -> Settings:
    layer_options = {
        "routes": _choice("ASCEND_SFA_ROUTES", "auto", "least-bytes", "gather"),
        "query_split": _choice("ASCEND_SFA_QUERY_SPLIT", "auto", "on", "off"),
        "token_split": _choice("ASCEND_SFA_TOKEN_SPLIT", "auto", "on", "off"),
        "batch_invariant": _choice("ASCEND_SFA_BATCH_INVARIANT", "0", "1") == "1",
        "hardware": os.environ.get("ASCEND_SFA_HARDWARE") or None,
        "workspace_bytes": _size("ASCEND_SFA_WORKSPACE"),
    }
    return Settings(
        layer_options,
        verified_steps=_count("ASCEND_SFA_VERIFY"),
        shards_indexer=_choice("ASCEND_SFA_INDEXER_SHARDS", "1", "0") == "0",
    )


def check_versions() -> None:
    """The plugin overrides private methods, which change from one release to the next.

    This aborts rather than leave the stock path in place, because a version belongs to one host. If that host
    alone went on without the plugin, the ranks would wait in different collectives.
    """
    for package, tested in TESTED_VERSIONS.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            raise _refusal(f"an installation without {package} (it needs {tested})") from None
        # A local label, as in 0.35.0+empty, names the build and not the source.
        if found.partition("+")[0] != tested:
            raise _refusal(f"{package} {found} (it needs {tested})")


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"ascend-sfa does not support {what}. Unset {SWITCH} to run without it.")
