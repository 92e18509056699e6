"""The reference, the schema and every example stay in step with the code."""

import argparse
import re
import textwrap
from operator import attrgetter
from pathlib import Path

import pytest

from tests.config.keys import dotted
from tests.config.reference import MARK, reference
from trtllmd.cli.commands import check, schema
from trtllmd.config.settings import NODE_KEYS, SLOT_KEYS

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/configuration.md").read_text()
SAMPLE = (ROOT / "etc/trtllmd.toml").read_text()
SLOT = '[slots.a]\nmodel_repository = "/m"\n'


def examples():
    texts = {str(path.relative_to(ROOT)): path.read_text() for path in ROOT.glob("etc/**/*.toml")}
    for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        blocks = re.findall(r"```toml\n(.*?)```", path.read_text(), re.DOTALL)
        texts |= {f"{path.name}-{at}": textwrap.dedent(block) for at, block in enumerate(blocks)}
    return [
        pytest.param(text, id=name)
        for name, text in sorted(texts.items())
        if re.search(r"^\[(slots|node|defaults)\b", text, re.MULTILINE)
    ]


def rows(heading):
    section = REFERENCE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"^\| `([a-z0-9_.]+)` \| ?(.*?) \|", section, re.MULTILINE))


@pytest.mark.parametrize("text", examples())
def test_every_example_passes_check(load, tmp_path, text):
    assert load(text, files=False).problems == []
    problems = check.review(str(tmp_path / "trtllmd.toml"), files=False).problems
    assert [str(problem) for problem in problems if problem.refuses] == []


def test_the_sample_loads_with_its_commented_keys_enabled(load):
    config = load(re.sub(r"(?m)^# (?=[\w.]+ = |\[)", "", SAMPLE), files=False)
    assert config.problems == []
    assert list(config.slots) == ["slot-1", "slot-2", "chat-1", "chat-2"]


def test_the_samples_commented_keys_are_the_defaults(load):
    head, slots = SAMPLE.split("[slots.slot-1]")
    enabled = re.sub(r"(?m)^# (?=[\w.]+ = )(?!.*example)", "", head)
    assert enabled != head
    plain, spelled_out = load(SAMPLE), load(f"{enabled}[slots.slot-1]{slots}")
    assert (spelled_out.node, spelled_out.slots) == (plain.node, plain.slots)


@pytest.mark.parametrize(("heading", "keys"), [("Node keys", NODE_KEYS), ("Slot keys", SLOT_KEYS)])
def test_the_reference_lists_every_key(heading, keys):
    names = set(dotted(keys))
    assert set(rows(heading)) == names - {name.rpartition(".")[0] for name in names}


@pytest.mark.parametrize(("heading", "table"), [("Node keys", "node"), ("Slot keys", "defaults")])
def test_the_reference_gives_the_true_defaults(load, heading, table):
    literal = {k: v[1:-1] for k, v in rows(heading).items() if re.fullmatch("`[^`]+`", v)}
    assert len(literal) > 5
    lines = "".join(f"{table}.{key} = {value}\n" for key, value in literal.items())
    settings = attrgetter("node", "slots", "problems")
    assert settings(load(lines + SLOT)) == settings(load(SLOT))


def test_the_reference_is_generated_from_the_schema():
    assert REFERENCE.partition(MARK)[2] == reference(), "run python -m tests.config.reference"


def test_the_shipped_schema_is_current(capsys):
    assert schema.run(argparse.Namespace()) == 0
    shipped = (ROOT / "etc/trtllmd.schema.json").read_text()
    assert capsys.readouterr().out == shipped, "run: trtllmd schema > etc/trtllmd.schema.json"
