"""Fused norm-and-pool and thin convolutions, for the small layers around the operation."""
