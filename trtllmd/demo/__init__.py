"""A demonstration on a real Triton that needs no GPU."""
