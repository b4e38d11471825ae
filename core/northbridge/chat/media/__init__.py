"""From a request's images to pixels, for `LLM` and the server alike."""
