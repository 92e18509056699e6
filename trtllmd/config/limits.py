"""How much config is read before it is refused."""

MAX_BYTES = 2**20  # the main file and its includes together; and each env_file
MAX_SLOTS = 1024  # replicas counted
MAX_FILES = 1024
MAX_DEPTH = 32  # parts of a key, plus the lists around it
MAX_ENTRIES = 1024  # of one list or table
MAX_NAME = 63
MAX_PROBLEMS = 1000
MAX_TEXT = 2**17 - 1024  # Linux refuses an argument or a variable of 128 KiB (MAX_ARG_STRLEN)
