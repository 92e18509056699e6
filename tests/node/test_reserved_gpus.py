"""An index in `node.reserved_gpus` keeps its card from the slots when the indices shift."""

import pytest

from tests.allocation.nodes import load, with_card, without
from tests.support.simulation import slot
from trtllmd.common.errors import ConfigError

EIGHT = load("pcie-pairs")
THEIRS = EIGHT.gpus[7]


@pytest.fixture
def boot_with(sim):
    """Runs a node whose last card is reserved, and gives a way to boot it with other cards."""
    (file := sim.folder / "gpus.json").write_text(EIGHT.model_dump_json())
    sim.run({"a": slot(gpus=0)}, virtual_gpus=None, inventory=file, reserved_gpus=[7])

    def boot(inventory):
        file.write_text(inventory.model_dump_json())
        sim.reboot()
        sim.until_ready()

    return boot


@pytest.mark.parametrize("uuid", [THEIRS.uuid, "GPU-replacement"])
def test_the_reserved_card_stays_reserved_when_an_earlier_one_is_lost(sim, boot_with, uuid):
    boot_with(without(with_card(EIGHT, 7, uuid=uuid), 0))
    with pytest.raises(ConfigError, match=r"GPU 6 is in node\.reserved_gpus"):
        sim.reload({"a": slot(gpus=[6])})
    notes = sim.reload({"a": slot(gpus=6)}).proposal.notes
    assert sorted(sim.gpus("a")) == [0, 1, 2, 3, 4, 5]
    assert not any("to reserve" in note for note in notes)


def test_a_boot_without_the_reserved_card_does_not_forget_it(sim, boot_with):
    boot_with(without(EIGHT, 7))
    boot_with(without(EIGHT, 0))
    with pytest.raises(ConfigError, match=r"GPU 6 is in node\.reserved_gpus"):
        sim.reload({"a": slot(gpus=[6])})


def test_an_index_that_names_no_card_does_not_free_the_others(sim, boot_with):
    sim.reload({"a": slot(gpus=0)}, reserved_gpus=[7, 15])
    boot_with(without(EIGHT, 0))
    with pytest.raises(ConfigError, match=r"GPU 6 is in node\.reserved_gpus"):
        sim.reload({"a": slot(gpus=[6])})


def test_an_edit_of_the_list_goes_by_todays_indices(sim, boot_with):
    boot_with(without(EIGHT, 0))
    sim.reload({"a": slot(gpus=[6])}, reserved_gpus=[0, 7])
    assert [gpu["uuid"] for gpu in sim.shown("a")["gpus"]] == [THEIRS.uuid]
