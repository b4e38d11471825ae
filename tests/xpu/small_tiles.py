"""A plugin that shrinks the A770's bounded tiles, so that small cases need several of each."""

from northbridge_triton import encoder, expanding, sdpa

API_VERSION = 1

sdpa.MAX_KEYS = 40
sdpa.MAX_SCORES = 1000
encoder.PACKED_TOKENS = 20
encoder.MAX_KEY_ELEMENTS = 2000
expanding.TILE_ELEMENTS = 1
expanding.FEW_ROWS = 2
