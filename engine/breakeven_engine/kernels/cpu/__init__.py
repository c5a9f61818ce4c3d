"""Batched torch: the CPU path, and the reference for the Triton kernels."""
