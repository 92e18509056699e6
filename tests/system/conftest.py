import os
import shutil

import pytest

from tests.system.box import Box


@pytest.fixture(scope="module")
def box_options():
    return []


@pytest.fixture(scope="module")
def box(tmp_path_factory, box_options):
    if os.geteuid() != 0 or not all(map(shutil.which, ("debootstrap", "systemd-nspawn"))):
        pytest.skip("needs root, and Debian's debootstrap and systemd-container")
    box = Box(tmp_path_factory.mktemp("box"))
    try:
        box.up(*box_options)
        yield box
    finally:
        box.down()
