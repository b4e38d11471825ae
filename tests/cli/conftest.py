import logging

import pytest


@pytest.fixture(autouse=True)
def restore_logging():
    """`main` sets up logging for the whole process."""
    logger = logging.getLogger("northbridge")
    handlers, level = logger.handlers[:], logger.level
    yield
    logger.handlers = handlers
    logger.setLevel(level)
