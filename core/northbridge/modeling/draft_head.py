"""A draft head: a layer or so that guesses a model's next tokens from its hidden states."""

from northbridge.modeling.builder import Builder
from northbridge.modeling.family import Family
from northbridge.modeling.stack import Guide


class DraftHead(Family):
    """Its row for a position has the token after it, and in `Step.guide` the target's state there.

    Past the target's last token, its own state stands in. `Builder.target` lends it the target's
    embedding and head.
    """

    target_layers: tuple[int, ...] = ()
    """Those whose inputs it reads."""
    passes_on_normed: bool = True
    """The state that stands in is the one after its final norm, rather than before."""

    def guide(self, b: Builder) -> Guide:
        """Runs in the target's steps, on the inputs of `target_layers` and then its last state."""
        return lambda states, step: states[-1]
