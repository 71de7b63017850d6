"""The library's own exceptions. Bad arguments raise ValueError or TypeError."""


class PeerTimeoutError(RuntimeError):
    """A rank waited in vain for a peer that died, stalled or skipped a call."""

    __module__ = "dist_gemm"
