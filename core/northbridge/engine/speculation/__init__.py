"""Speculative decoding: guess a few tokens, and have one step of the model verify them all.

A token's draw depends only on its logits, its seed and its index. So the step samples after each
guess as it would have anyway, and a guess is kept if it is the token that was sampled before it.
"""
