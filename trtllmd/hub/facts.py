"""What a slot asks of the hub, and what that was found to be."""

import os

from trtllmd.common.record import Record


class Wanted(Record):
    repo: str
    revision: str  # It is a branch, a tag or a commit.
    cache: str  # This is the folder on the host that holds every `models--*`.
    load_format: str = "hf"  # It is "gguf", or one of the values of vLLM's --load-format.
    gguf: str = ""  # It is the name of a file, or a quantization such as Q4_K_M.
    with_projector: bool = False

    @property
    def folder(self) -> str:
        return os.path.join(self.cache, f"models--{self.repo.replace('/', '--')}")

    @property
    def ref_file(self) -> str:
        return os.path.join(self.folder, "refs", self.revision)

    def snapshot(self, commit: str) -> str:
        return os.path.join(self.folder, "snapshots", commit)


class Pin(Record):
    """One commit of a model. A slot keeps it until its config is next applied."""

    wanted: Wanted
    commit: str
    files: tuple[str, ...]  # The server loads these. Of a GGUF, the first is the one to name.
    is_whole: bool = False  # The cache has all of them.
    # The cache's name for the revision stood for this commit, which may be an older one.
    cached_commit: str = ""
    # Commits with the same files to load have the same digest. It is empty if that is not known.
    content: str = ""

    @property
    def snapshot(self) -> str:
        return self.wanted.snapshot(self.commit)

    @property
    def path(self) -> str:
        """Returns what the server is given as its model."""
        is_file = self.wanted.load_format == "gguf"
        return os.path.join(self.snapshot, self.files[0]) if is_file else self.snapshot

    @property
    def projector(self) -> str | None:
        is_there = self.wanted.with_projector and "mmproj" in os.path.basename(self.files[-1])
        return os.path.join(self.snapshot, self.files[-1]) if is_there else None


def is_same_hub_model(old: Pin | None, new: Pin | None) -> bool:
    """Says whether the same revision has the same files to load, as after an edit of a README."""
    return bool(
        old and new and old.content and (old.wanted, old.content) == (new.wanted, new.content)
    )
