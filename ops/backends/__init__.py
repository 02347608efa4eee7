"""Chooses between the kernels and the reference, and ties the kernels into torch."""
