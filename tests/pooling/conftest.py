import importlib.util

import pytest

from northbridge import LLM

# A GPU machine may have only what the engine needs, and runs none of these.
collect_ignore_glob = [] if importlib.util.find_spec("fastapi") else ["test_*.py"]

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def _served(name):
    from tests.support.serving import serving

    with (
        LLM(name) as llm,
        serving(llm.engine, served_model_name=(name,)) as server,
    ):
        server.llm, server.model = llm, name
        yield server


@pytest.fixture(scope="package")
def embedder():
    yield from _served(EMBEDDER)


@pytest.fixture(scope="package")
def reranker():
    yield from _served(RERANKER)
