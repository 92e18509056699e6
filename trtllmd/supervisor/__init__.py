"""The life of each slot, and of the node."""
