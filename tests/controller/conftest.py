import pytest

from tests.controller.rig import Rig


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig
