"""The keeper and the shim outlive a daemon, and use the standard library only.

A running release starts them by name in newly installed code, so their names must stay.
"""
