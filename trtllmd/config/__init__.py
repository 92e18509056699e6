"""TOML to typed settings, and the error messages."""
