"""The kernel interfaces that the suite has cases for, in the support table's order."""

from northbridge_conformance.kernels import (
    adapters,
    attention,
    convolution,
    encoder_attention,
    gated_activation,
    indexer,
    latent_attention,
    linear,
    matrix_state,
    moe,
    norm,
    rotary,
    routing,
    sampling,
)

_CHECKS = (
    attention.CHECKS,
    linear.CHECKS,
    moe.CHECKS,
    norm.CHECKS,
    rotary.CHECKS,
    gated_activation.CHECKS,
    routing.CHECKS,
    sampling.CHECKS,
    convolution.CHECKS,
    matrix_state.DELTA_NET_CHECKS,
    matrix_state.STATE_SPACE_CHECKS,
    latent_attention.CHECKS,
    indexer.CHECKS,
    encoder_attention.CHECKS,
    adapters.CHECKS,
)
INTERFACES = {checks.interface: checks for checks in _CHECKS}
