"""The fault campaign. Without --campaign, each part runs a seeded sample of itself."""

import pytest


@pytest.fixture
def times(pytestconfig):
    return lambda full, quick: full if pytestconfig.getoption("campaign") else quick


@pytest.fixture
def report(request, capsys, times):
    """Print a figure for docs/reliability.md."""

    def say(text):
        with capsys.disabled():
            print(f"\n{request.node.name}: {text}")

    return times(say, bool)
