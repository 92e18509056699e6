"""Writes, rotates and reads the log of a launch."""
