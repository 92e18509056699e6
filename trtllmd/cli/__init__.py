"""The `trtllmd` command, and the entry points of the daemon and of its upgrade."""
