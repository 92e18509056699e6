"""Turns shell scripts that call launch_triton_server.py into slots. It runs nothing."""
