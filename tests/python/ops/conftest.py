"""The fixtures of the operators' tests."""

import pytest
from samples import arguments_of, find, table_of_families


@pytest.fixture
def run_sample(request):
    """Calls an operator on its sample with some changes, and returns the results and the arguments.
    Each change is a value, or a function of the sample's arguments."""

    def run(name, **changes):
        sample = table_of_families("SAMPLES")[name]
        if hasattr(sample, "on_950"):
            request.getfixturevalue("ascend950")
        given = arguments_of(name, sample)
        given |= {key: x(given) if callable(x) else x for key, x in changes.items()}
        return find(name)(**given), given

    return run
