"""A supervisor for Triton and TensorRT-LLM servers on one GPU node."""

__version__ = "0.1.0"
