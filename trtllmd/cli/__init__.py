"""The trtllmd and trtllmctl commands."""
