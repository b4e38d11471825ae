import functools

import pytest

from tests.support.tiny import tiny_model
from tests.support.vision import tiny_vision_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's tiny checkpoint, which tests must leave as it is."""
    return functools.cache(lambda family: tiny_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The same for a family with its vision tower."""
    return functools.cache(lambda name: tiny_vision_model(name, tmp_path_factory.mktemp(name)))
