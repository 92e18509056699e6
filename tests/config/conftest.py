import pytest

from trtllmd.common.errors import ConfigError
from trtllmd.config.load import load_config


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        path = tmp_path / "trtllmd.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(str(path), **options)

    return load


@pytest.fixture
def errors(load, tmp_path):
    """Every problem as it is printed, without the test's folder."""

    def errors(text):
        try:
            problems = load(text).problems
        except ConfigError as error:
            problems = error.problems
        return [str(problem).replace(f"{tmp_path}/", "") for problem in problems]

    return errors
