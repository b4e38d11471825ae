import functools

import pytest

from tests.support.formats import WRITERS


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Gives a format's checkpoint and its dense twin, each written once."""
    root = tmp_path_factory.mktemp("formats")
    return functools.cache(lambda name: (root / name, WRITERS[name](root / name)))
