"""`scripts/test released` unpacks the release's source, and builds today's library and package."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def release():
    return Path(os.environ["RELEASED_SOURCE"])
