"""What the model's files say about how it must be launched."""

import os
from typing import Literal

from trtllmd.common.record import Record
from trtllmd.hub.facts import Pin

MAX_WORLD_SIZE = 1024


class Parallelism(Record):
    """How a model is split over GPUs. A size is None where its source does not give it."""

    tp: int | None = None
    pp: int | None = None
    cp: int | None = None
    dp: int | None = None  # whole copies of the model, within one server
    source: str = ""  # file:line

    @property
    def size(self) -> int:
        return (self.tp or 1) * (self.pp or 1) * (self.cp or 1) * (self.dp or 1)

    def __str__(self) -> str:
        copies = f" x dp {self.dp}" if self.dp else ""
        return (
            f"tp {self.tp or 1} x pp {self.pp or 1} x cp {self.cp or 1}{copies}, from {self.source}"
        )


class IdGroups(Record):
    """`0,1;2,3`: a group of ids for each instance of a model."""

    groups: tuple[tuple[int, ...], ...]
    line: int

    @property
    def ids(self) -> set[int]:
        return {member for group in self.groups for member in group}


class Model(Record):
    """One folder of a Triton model repository."""

    name: str
    config: str = ""  # the path of its config.pbtxt, if it has one
    # engine: TensorRT-LLM's engine backend, in C++ or Python. llmapi: its successor.
    # vision: the encoder of a multimodal model, which runs on rank 0 but joins MPI on every rank.
    kind: Literal["engine", "llmapi", "vision", "other", "unreadable"] = "other"
    backend: str = ""
    parallelism: Parallelism | None = None
    decoupled: bool = False  # it sends its responses whenever it likes
    instances: int = 1
    instances_line: int = 0
    device_ids: IdGroups | None = None
    participant_ids: IdGroups | None = None
    steps: tuple[str, ...] = ()  # the models that an ensemble calls
    needs: tuple[str, ...] = ()  # tokenizers, engines and weights: paths, or names on the hub
    one_token: str | None = None  # the JSON that asks its /generate route for one token


class ModelFacts(Record):
    source: str | None = None  # as configured
    resolved: str | None = None  # with symlinks resolved; None if it was not seen on this host
    hub: Pin | None = None  # `resolved` is then its place in the cache, downloaded or not.
    models: tuple[Model, ...] = ()
    parallelism: Parallelism | None = None  # from the server's options file
    option_keys: tuple[str, ...] = ()  # what that file sets
    weights: int | None = None  # These are their bytes once loaded, if it is one whole model.
    attention_heads: int | None = None
    architecture: str = ""  # This is the first that its config.json names.
    option_values: dict[str, str] = {}  # These are the few in the options file that we act on.

    @property
    def folders(self) -> list[str]:
        """Returns the folders of its weights on this host, with those of a repository's engines."""
        sources = (one.parallelism.source for one in self.models if one.parallelism)
        engines = (os.path.dirname(source) for source in sources if os.path.isabs(source))
        return [*dict.fromkeys([self.resolved, *engines])] if self.resolved else []

    @property
    def path(self) -> str | None:
        return self.resolved or self.source
