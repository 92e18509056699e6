"""Assigns GPUs, ports, CPUs and names. Pure: no I/O."""
