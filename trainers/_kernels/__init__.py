"""Triton kernels for a network and its loss. Import their modules only once Triton is known to work."""
