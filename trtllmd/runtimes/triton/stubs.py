"""The processes in which Triton runs Python models. It says "ready" when one has died."""

NAME = "triton_python_b"  # the kernel keeps 15 characters of a name


def reaping_timeout(exit_status: int | None) -> int:
    """Triton collects the stub of a model that it unloads; one that crashed stays a zombie.

    An unload ends it with status 0, and may be slow under load.
    """
    return 30 if exit_status == 0 else 2
