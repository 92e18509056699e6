"""Reads a Triton model repository."""
