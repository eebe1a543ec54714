import pytest

from foothill import _C


@pytest.fixture(autouse=True)
def checks():
    """Every finding fails a test, unless the test calls this with another level."""
    before = _C.current_checks()
    _C.use_checks("strict")
    yield _C.use_checks
    _C.use_checks(before)
