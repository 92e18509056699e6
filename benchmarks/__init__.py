"""trtllmd beside other supervisors, on the same children in one run: `make bench`."""
