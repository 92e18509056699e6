"""One module for each trtllmd command."""
