"""Northbridge: an LLM inference server whose hardware support is all plugins."""
