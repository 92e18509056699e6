import pytest

from trtllmd.common.text import suggest


@pytest.mark.parametrize(
    ("word", "hint"),
    [("modle", "model"), ("MODLE", "model"), ("mod", "mode"), ("gpsu", "gpus"), ("ledom", None)],
)
def test_of_the_close_choices_one_with_the_same_letters_is_suggested(word, hint):
    assert suggest(word, ["mode", "model", "gpus"]) == (f" Did you mean {hint}?" if hint else "")
