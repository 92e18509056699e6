"""Small helpers for every layer. Standard library only, except `record`."""
