import functools

import pytest

from tests.support.tiny import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A family's tiny checkpoint, which tests must leave as it is."""
    return functools.cache(lambda family: tiny_model(family, tmp_path_factory.mktemp(family)))
