"""Checks before a launch, and causes after a failure."""
