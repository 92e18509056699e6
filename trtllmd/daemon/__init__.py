"""The daemon's process: its start, its line to the keeper, its log and its upgrade."""
