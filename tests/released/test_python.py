"""The release's Python names and programs, against today's package."""

import ast
import importlib
import inspect
import os
import subprocess
import sys
from inspect import Parameter

import pytest

# Each file of the release, and the module in which users find its names.
MODULES = {
    "_native.pyi": "ascend_sfa",
    "_types.py": "ascend_sfa",
    "_errors.py": "ascend_sfa",
    "pool.pyi": "ascend_sfa.pool",
    "distributed.py": "ascend_sfa.distributed",
}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def assert_takes_the_same_calls(function, released, name):
    today = {key: each for key, each in inspect.signature(function).parameters.items() if key != "self"}
    positional = [each.arg for each in released.args if each.arg not in ("self", "cls")]
    assert [key for key in today if today[key].kind in POSITIONAL][: len(positional)] == positional, name

    keywords = [each.arg for each in released.kwonlyargs]
    assert set(keywords) <= set(today), name
    defaults = dict(zip(reversed(positional), reversed(released.defaults), strict=False))
    defaults |= {key: value for key, value in zip(keywords, released.kw_defaults, strict=True) if value}
    for key, parameter in today.items():
        if key in defaults:
            assert parameter.default == ast.literal_eval(defaults[key]), f"the default of {key} in {name}"
        elif key not in positional + keywords:
            assert parameter.default is not Parameter.empty, f"{name} now needs {key}"


def assert_offers(owner, definitions):
    for node in definitions:
        name = getattr(node, "name", "_")
        if name in ("__new__", "__init__"):
            assert_takes_the_same_calls(owner, node.args, owner.__name__)
        elif name.startswith("_") and not name.endswith("__"):
            continue
        elif isinstance(node, ast.ClassDef):
            assert_is_the_same_class(getattr(owner, name), node)
        elif callable(getattr(owner, name)):
            assert_takes_the_same_calls(getattr(owner, name), node.args, f"{owner.__name__}.{name}")


def assert_is_the_same_class(today, released):
    bases = {base.id for base in released.bases}
    if "NamedTuple" in bases:
        # Programs unpack them, so they cannot grow.
        fields = [node.target.id for node in released.body if isinstance(node, ast.AnnAssign)]
        assert list(today._fields) == fields
    else:
        assert bases <= {base.__name__ for base in today.__mro__}
    assert_offers(today, released.body)


@pytest.mark.parametrize("file", MODULES)
def test_every_name_takes_the_same_calls(release, file):
    released = ast.parse((release / "python/ascend_sfa" / file).read_text())
    assert_offers(importlib.import_module(MODULES[file]), released.body)


def run_python(release, *arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *arguments], cwd=release, env=environment, check=True, timeout=600)


def test_the_released_manual_and_pool_programs_run(release):
    run_python(release, "-m", "pytest", "-q", "python/tests/test_docs.py", "python/tests/test_pool_pages.py")


def test_the_released_torchrun_example_reproduces_a_single_device(release):
    run_python(
        release, "python/tests/loopback_torchrun.py", "--nproc-per-node", "4", "examples/torchrun_layer.py"
    )
