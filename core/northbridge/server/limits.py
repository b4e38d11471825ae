"""What one request may ask for. docs/limits.md states each of these."""

HEADER_BYTES = 64 * 2**10
NESTING = 128
JSON_VALUES = 2_000_000
JSON_KEYS = 300_000
"""Counted as commas and opening brackets, and as colons: parsing cannot be interrupted."""
JSON_CONTAINERS = 100_000
"""Nor can validation, which is slow for objects."""
SMALL_BODY_BYTES = 256 * 2**10
LARGE_BODIES = 8
"""Larger bodies are parsed one at a time, and together hold at most this many times the largest."""
UPLOAD_PAUSE_SECONDS = 60
UNREAD_SECONDS = 600
IDLE_SECONDS = 75
HEADER_SECONDS = 20

MESSAGES = 8192
CHOICES = 128
SEQUENCES = 2048
"""Prompts times n."""
PROMPT_TOKENS = 2**22
"""Of all prompts, times n."""
PROMPT_SCORES = 2**21
"""Log-probabilities of prompts, alternatives included."""
OUTPUT_TOKENS = 2**23
"""Prompts times n times max_tokens."""
OUTPUT_SCORES = 2**21
"""Log-probabilities of outputs, alternatives included."""
TOKENIZED_TOKENS = 2**19
"""For /tokenize and /detokenize, unless the context is longer."""
STOP_STRINGS = 256
STOP_STRING_LENGTH = 1024
STOP_TOKEN_IDS = 1024
TOKEN_LIST = 2**18
"""logit_bias and allowed_token_ids."""

TOOLS = 1024
TOOL_NAME_LENGTH = 128
SCHEMA_DEPTH = 64
GRAMMAR_LENGTH = 2**20
"""Characters of a schema, regular expression, grammar or list of choices."""

IMAGE_REQUESTS = 512
"""Those that wait for their images to be fetched or decoded."""
IMAGE_FETCHES = 16
IMAGE_DECODES = 2
"""How many requests are at each at once."""
PIXEL_BYTES = 4 * 2**30
"""Of the preprocessed images of requests in flight. Past it, further ones wait to be decoded."""

ADAPTER_NAME_LENGTH = 256
ADAPTER_PATH_LENGTH = 4096
