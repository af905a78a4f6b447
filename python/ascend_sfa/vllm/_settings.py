"""The plugin's environment variables, and the versions that it is tested with."""

import os
from importlib import metadata
from typing import Any

from .._errors import InvalidArgumentError, UnsupportedError

SWITCH = "ASCEND_SFA_ENABLE"
TESTED_VERSIONS = {"vllm": "0.35.0", "vllm-ascend": "0.35.0rc1"}


def _choice(variable: str, *choices: str) -> str:
    """The variable's value. The first choice is the default."""
    value = os.environ.get(variable) or choices[0]
    if value not in choices:
        raise InvalidArgumentError(f"{variable}: must be one of {', '.join(choices)}, got {value!r}")
    return value


def enabled() -> bool:
    return _choice(SWITCH, "0", "1") == "1"


def routing() -> dict[str, Any]:
    """The routing arguments of `LayerConfig`."""
    return {
        "routes": _choice("ASCEND_SFA_ROUTES", "auto", "least-bytes", "gather"),
        "query_split": _choice("ASCEND_SFA_QUERY_SPLIT", "auto", "on", "off"),
    }


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"ascend-sfa does not support {what}. Unset {SWITCH} to run without it.")


def check_versions() -> None:
    """The plugin overrides private methods, which change from one release to the next."""
    for package, tested in TESTED_VERSIONS.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            raise refusal(f"an installation without {package} (it needs {tested})") from None
        # A local label, as in 0.35.0+empty, names the build and not the source.
        if found.partition("+")[0] != tested:
            raise refusal(f"{package} {found} (it needs {tested})")
