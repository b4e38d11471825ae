"""Makes test plugins visible to this process and to those that it starts."""

import contextlib
from pathlib import Path

import pytest

from northbridge.registry import EXTRA_PLUGINS_VARIABLE, installed

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def extra_plugins(*modules):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(EXTRA_PLUGINS_VARIABLE, ",".join(modules))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        installed.cache_clear()
        try:
            yield installed()
        finally:
            installed.cache_clear()
