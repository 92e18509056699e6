"""The GPU monitor is the only process that loads NVML.

A running release starts `monitor` by name in newly installed code, so that name must stay.
"""
