"""The waiting side of `tests.support.waiting.Gate`, for models."""

import os
import time


def wait_at(gate):
    open(f"{gate}.arrived", "w").close()
    while not os.path.exists(gate):
        time.sleep(0.01)
