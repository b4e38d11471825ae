import pytest

from tests.support.tiny import tiny_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("llama"))
