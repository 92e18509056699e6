"""The HTTP routes and the metrics."""
