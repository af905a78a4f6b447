import pytest

pytest.register_assert_rewrite("offline", "reference")

import forking  # noqa: E402

forking.warm_up()
