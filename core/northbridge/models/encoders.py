"""BERT and XLM-RoBERTa."""

from northbridge.modeling import Family

ENCODERS: list[type[Family]] = []
