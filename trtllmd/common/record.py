"""The base of every value that is validated or stored."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable, and equal to itself after a trip through JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
