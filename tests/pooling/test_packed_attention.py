"""Texts that share a call of torch's attention stay apart, whatever their values."""

import math

import pytest
import torch

from northbridge.backend import EncoderAttentionSpec
from northbridge_triton import SdpaEncoderAttention


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("side", ["k", "v"])
def test_a_text_that_overflows_spoils_only_its_own_result(side, value):
    spec = EncoderAttentionSpec(dtype="float32", heads=4, kv_heads=2, head_size=8, scale=0.3)
    kernel = SdpaEncoderAttention(spec, None, torch.device("cpu"))
    starts = [0, 3, 7, 12]
    inputs = {"q": torch.rand(12, 4, 8), "k": torch.rand(12, 2, 8), "v": torch.rand(12, 2, 8)}
    inputs |= {"starts": torch.tensor(starts, dtype=torch.int32), "host_starts": starts}
    before = kernel.run(**inputs)
    inputs[side][4] = value
    after = kernel.run(**inputs)
    others = [*range(3), *range(7, 12)]
    torch.testing.assert_close(after[others], before[others])
    assert not after[3:7].isfinite().any()
