"""Encodings, syntax errors, limits and includes."""

import os

import pytest

from trtllmd.common.errors import ConfigError
from trtllmd.config.load import load_config
from trtllmd.config.locator import locate_keys

TEXT = '# é\n[slots.a]\nmodel_repository = "/modèles"\n'
INCLUDE = 'node.include = ["conf.d/*.toml"]\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_editors_save_them_load(load, encoding, newline):
    config = load(TEXT.replace("\n", newline).encode(encoding))
    assert config.slots["a"].model_repository == "/modèles"
    assert config.line_of("a", "model_repository") == 3


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", [TEXT, "[slots.a] # \u20ac"])
def test_any_other_encoding_is_refused(errors, text, encoding):
    [error] = errors(text.encode(encoding))
    assert error.startswith("trtllmd.toml:1: ") and error.endswith("Save it as UTF-8.")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("\n# é".encode("latin-1"), "Save it as UTF-8"),
        ("\na = \u201cb\u201d", "curly quotes"),
        ("\na =\u00a01", "U+00A0 is an invisible character"),
        ("\na = 90s", "Text needs quotes"),
        ("\na = True", "lower case"),
        ("a = 1\na = 2", "only once"),
        ("\na: 1", "Write key = value"),
        ('\na = "C:\\models"', "single quotes"),
        ('\na = "\\ud800"', "not valid TOML"),
        ("\na = 1\0", "NUL"),
        ("\na = " + "[" * 5000, "nested more than 32 deep"),
        ("\n" + "a." * 5000 + "a = 1", "nested more than 32 deep"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_text_that_is_not_toml_gets_its_line_and_cause(errors, text, says):
    [error] = errors(text)
    assert error.startswith("trtllmd.toml:2: ")
    assert says in error


def test_a_syntax_error_does_not_repeat_the_line(errors):
    assert "hunter22" not in errors("[defaults.env]\nHF_TOKEN = hunter22")[0]


@pytest.mark.parametrize("number", ["9" * 5000, "0x" + "f" * 5000], ids=["decimal", "hex"])
def test_an_endless_number_is_refused(errors, number):
    [error] = errors(f"node.log_keep = {number}")
    assert "number" in error and len(error) < 200


def test_more_than_a_mebibyte_is_refused(errors):
    assert errors("#" * 2**20) == []
    assert errors("#" * 2**20 + "#") == ["trtllmd.toml: is larger than 1 MiB, which is the limit."]


def test_endless_errors_are_cut_short(errors):
    found = errors("".join(f"key{number} = 1\n" for number in range(5000)))
    assert len(found) == 1001
    assert any("too many errors" in error for error in found)


@pytest.mark.parametrize(
    ("make", "says"),
    [(os.mkfifo, "is a pipe"), (os.mkdir, "is a folder"), (str, "No such file")],
)
def test_what_is_not_a_file_is_refused_without_waiting(tmp_path, make, says):
    make(tmp_path / "config")
    with pytest.raises(ConfigError, match=says):
        load_config(str(tmp_path / "config"))


def test_keys_are_located_past_strings_comments_and_inline_tables():
    lines = locate_keys(
        '''a = """
        b = "" \\""" [
        """  # c = {
        [t."x\\u0041".'y.z']
        list = [
          { inner = "]" }, 'd = 1',
        ]
        table = { e = [1,
          2], f.g = {} }
        h = 1'''
    )
    table = ("t", "xA", "y.z")
    assert {key[3:]: line for key, line in lines.items() if key[:3] == table} == {
        (): 4,
        ("list",): 5,
        ("list", "inner"): 6,
        ("table",): 8,
        ("table", "e"): 8,
        ("table", "f"): 9,
        ("table", "f", "g"): 9,
        ("h",): 10,
    }
    assert [key for key in lines if len(key) == 1] == [("a",), ("t",)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "conf.d").mkdir()
    return tmp_path / "conf.d"


def test_included_slots_follow_in_name_order_with_paths_from_their_own_file(load, folder):
    for name in ("s10", "s2"):
        (folder / f"{name}.toml").write_text(f'[slots.{name}]\nmodel_repository = "m"')
    config = load(f'{INCLUDE}defaults.executable = "./server"\n{TEXT}')
    assert list(config.slots) == ["a", "s2", "s10"]
    slot = config.slots["s2"]
    assert (slot.model_repository, slot.workdir) == (f"{folder}/m", str(folder))
    assert slot.executable == f"{folder.parent}/server"


def test_a_glob_may_match_nothing_but_a_named_file_must_exist(errors):
    assert errors(INCLUDE) == []
    [error] = errors('node.include = "more.toml"')
    assert error.startswith("trtllmd.toml:1: node.include: more.toml: can't be read")


def test_a_glob_in_a_folder_that_cannot_be_listed_is_an_error(errors, tmp_path):
    (tmp_path / "conf.d").symlink_to("conf.d")
    assert "can't list conf.d" in errors(INCLUDE)[0]


def test_a_file_is_read_once_and_its_folders_name_is_no_pattern(tmp_path):
    folder = tmp_path / "node[1]"
    folder.mkdir()
    (folder / "main.toml").write_text('node.include = ["*.toml", "more.toml"]')
    (folder / "more.toml").write_text(TEXT)
    config = load_config(str(folder / "main.toml"))
    assert (list(config.slots), config.problems) == (["a"], [])


def test_errors_in_included_files_name_those_files(errors, folder):
    (folder / "1.toml").write_text("[defaults]\ngpus = 1")
    (folder / "2.toml").write_text("\n= 1")
    (folder / "3.toml").write_text(TEXT)
    first, second, third = sorted(errors(INCLUDE + TEXT))
    assert first.startswith("conf.d/1.toml:1: defaults: an included file holds only [slots.NAME]")
    assert second.startswith("conf.d/2.toml:2: not valid TOML")
    assert third.startswith("conf.d/3.toml:2: slots.a: the name a is already used by [slots.a] at")


def test_includes_count_towards_the_size_limit(errors, folder):
    for name in "abc":
        (folder / f"{name}.toml").write_text("#" * 2**19)
    [error] = errors(INCLUDE)
    assert "makes the config larger than 1 MiB" in error


def test_an_empty_file_is_not_taken_for_a_node_without_slots(errors):
    [error] = errors("")
    assert error.startswith("trtllmd.toml: is empty")
