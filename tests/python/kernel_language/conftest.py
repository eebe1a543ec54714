import pytest


@pytest.fixture(autouse=True)
def _strict(checks):
    pass
