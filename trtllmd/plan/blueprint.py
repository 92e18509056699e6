"""Everything that is needed to launch a slot, as one value that can be stored."""

from trtllmd.allocation.assignment import Assignment
from trtllmd.allocation.names import lane_name, of_copy
from trtllmd.common.record import Record, changed
from trtllmd.config.settings import NodeSettings, SlotSettings
from trtllmd.containers.facts import ContainerFacts
from trtllmd.models.facts import ModelFacts
from trtllmd.runtimes.assemble.command_line import launch_spec
from trtllmd.runtimes.assemble.container import container_of
from trtllmd.runtimes.base import Runtime
from trtllmd.runtimes.registry import runtime_for
from trtllmd.runtimes.spec import LaunchSpec


class Survey(Record):
    """What was read from disk."""

    facts: ModelFacts = ModelFacts()
    # False if some of the model's files were missing or broken. `facts` are then the last good
    # ones, if there are any.
    complete: bool = True
    executable: str = ""
    mpirun: str = "mpirun"
    mpi_major: int | None = None
    container: ContainerFacts | None = None
    # It maps each path in the command line that passes a link to its target.
    links: dict[str, str] = {}
    # It has a fingerprint of each file and folder that the server loads.
    files: dict[str, str] = {}


class Blueprint(Record):
    settings: SlotSettings
    survey: Survey
    assignment: Assignment

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def lane_name(self) -> str:
        return lane_name(self.name, self.assignment.lane)

    @property
    def set_name(self) -> str:
        return self.settings.set_name

    @property
    def model_path(self) -> str | None:
        return self.survey.facts.path

    @property
    def needs_pull(self) -> bool:
        return self.needs_image or self.needs_model

    @property
    def needs_model(self) -> bool:
        """Says whether a hub model has to be pulled first.

        With no commit known the server could fetch the model itself, but it would ignore
        `revision`.
        """
        pin = self.survey.facts.hub
        return not pin.is_whole if pin else self.settings.revision is not None

    @property
    def needs_image(self) -> bool:
        container, facts = self.settings.container, self.survey.container
        return bool(container and container.pull == "missing" and facts and facts.needs_pull)

    def in_place_of(self, other: "Blueprint") -> "Blueprint":
        """Returns this blueprint on the other's GPUs and ports, and in its lane."""
        return changed(self, assignment=other.assignment.on_terms_of(self.assignment))

    def in_lane(self, lane: int, node: NodeSettings, node_id: str) -> "Blueprint":
        """Returns this blueprint with the file and MPI names of that lane."""
        if self.assignment.lane == lane:
            return self
        names = of_copy(node, node_id, self.name, lane)
        return changed(self, assignment=changed(self.assignment, **names))

    def runtime(self) -> Runtime:
        return runtime_for(self.settings, self.survey.facts)

    def spec(self) -> LaunchSpec:
        runtime = self.runtime()
        return launch_spec(
            runtime,
            self.assignment,
            executable=self.survey.executable or runtime.executables[-1],
            mpirun=self.survey.mpirun,
            mpi_major=self.survey.mpi_major,
            container=container_of(self.settings, self.survey.container, self.assignment),
        )
