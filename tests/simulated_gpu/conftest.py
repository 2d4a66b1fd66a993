import pytest

from tests.simulated_gpu import simulated_card


@pytest.fixture
def card():
    with simulated_card("H100") as card:
        yield card
