"""What `LLM` does with a model that embeds or scores."""

from northbridge.engine.engine import Engine


class PoolingMethods:
    engine: Engine
