"""The GPU inventory, its topology and the NVML monitor."""
