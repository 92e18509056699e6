from tests.layout.conftest import bench

__all__ = ["bench"]
