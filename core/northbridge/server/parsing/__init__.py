"""Splits a model's text into reasoning, answer and tool calls as it is generated."""
