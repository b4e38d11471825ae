import pytest

from northbridge_cpu import native


@pytest.fixture(params=native.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Forces each path in turn, on three threads so that work is shared unevenly."""
    if request.param not in native.available_instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    with monkeypatch.context() as patch:
        patch.setenv(native.INSTRUCTION_SET_VARIABLE, request.param)
        native.configure(threads=3)
        yield request.param
    native.configure(threads=1)
