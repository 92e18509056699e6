import os
import shutil

import pytest

from tests.system.box import Box


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    if os.geteuid() != 0 or not all(map(shutil.which, ("debootstrap", "systemd-nspawn"))):
        pytest.skip("needs root, and Debian's debootstrap and systemd-container")
    box = Box(tmp_path_factory.mktemp("box"))
    try:
        box.up()
        yield box
    finally:
        box.down()
