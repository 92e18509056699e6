"""Starts, finds and ends processes: the keeper, the shim, groups and cgroups."""
