"""From each text's pooled hidden state to its embedding or its score."""

from torch import Tensor
from torch.nn import functional

from northbridge.checkpoint.pooling import Pooling
from northbridge.errors import NorthbridgeError
from northbridge.modeling.builder import Builder
from northbridge.modeling.shares import Share
from northbridge.modeling.stack import Block
from northbridge.modeling.step import Step
from northbridge.modeling.vocabulary import Vocabulary


class EmbeddingHead:
    """The pooled state is the embedding. Each request cuts and normalizes it in its own way."""

    def __init__(self, hidden: int, pooling: Pooling) -> None:
        if pooling.dimensions and pooling.dimensions > hidden:
            raise NorthbridgeError(
                f"hidden_size is {hidden}, too few for {pooling.dimensions} dimensions"
            )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return x


class Classifier:
    """Rows of a linear layer that every rank holds, run in float32 so that close scores differ."""

    def __init__(
        self,
        b: Builder,
        name: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        rows: range | None = None,
    ) -> None:
        rows = rows or range(outputs)
        share = Share(parts=(range(outputs),), held=rows, size=len(rows))
        self.weight = b.matrix(name, inputs=inputs, outputs=share)
        self.bias = b.tensor(f"{name}.bias", share, dtype="float32") if bias else None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        return functional.linear(x.float(), self.weight.float(), self.bias)


class TokenScore:
    """One token's logit, less another's. Only their rows of the head are loaded."""

    def __init__(self, b: Builder, vocabulary: Vocabulary, tokens: tuple[int, ...]) -> None:
        place, name = _find_head(b, vocabulary)
        self.logits = []
        for token in tokens:
            if type(token) is not int or not 0 <= token < vocabulary.size:
                raise NorthbridgeError(
                    f"vocab_size is {vocabulary.size}, and a score needs the logit of {token!r}"
                )
            row = range(token, token + 1)
            self.logits.append(
                Classifier(place, name, vocabulary.hidden, vocabulary.size, rows=row)
            )

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        score = self.logits[0](x, step)
        for against in self.logits[1:]:
            score = score - against(x, step)
        return score


def decoder_pooled_head(b: Builder, vocabulary: Vocabulary, pooling: Pooling) -> Block:
    if pooling.task == "embed":
        return EmbeddingHead(vocabulary.hidden, pooling)
    if pooling.score_tokens:
        return TokenScore(b, vocabulary, pooling.score_tokens)
    return Classifier(b.outermost(), "score", vocabulary.hidden, 1)


def _find_head(b: Builder, vocabulary: Vocabulary) -> tuple[Builder, str]:
    """A head that is stored is used even if config.json ties it, as transformers does."""
    outside = b.outermost()
    # Older multimodal checkpoints keep it beside the language model.
    spellings = vocabulary.head, f"language_model.{vocabulary.head}"
    name = outside.find(vocabulary.embedding, *spellings)
    if name in spellings:
        return outside, name
    if vocabulary.tied:
        return b, vocabulary.embedding
    return outside, vocabulary.head
