"""Becomes the installed pynvml, with the fake library in place of libnvidia-ml.so.1."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

from fake_libnvml import Library

_elsewhere = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
exec(PathFinder.find_spec("pynvml", _elsewhere).loader.get_code("pynvml"))
nvmlLib = Library()
