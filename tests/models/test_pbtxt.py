import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtllmd.models.pbtxt import Message, PbtxtError, Scalar, parse


def plain(message):
    return [
        (name, plain(value) if isinstance(value, Message) else value.text)
        for name, value in message.fields
    ]


NAMES = st.from_regex(r"[a-z][a-z_0-9]{0,6}", fullmatch=True)
TREES = st.recursive(
    st.lists(st.tuples(NAMES, st.text(max_size=8)), max_size=3),
    lambda inner: st.lists(st.tuples(NAMES, st.text(max_size=8) | inner), max_size=3),
    max_leaves=8,
)


def written(tree, random):
    """`tree`, in any of the ways that the format allows."""

    def gap():
        return random.choice([" ", "\r\n", "\t", ' # a "comment {\n'])

    def string(text):
        quote = random.choice("'\"")
        escaped = "".join(
            char
            if char not in f"\\\n{quote}" and random.random() < 0.8
            else "".join(f"\\{byte:03o}" for byte in char.encode())
            for char in text
        )
        return quote + escaped + quote

    text = ""
    for name, value in tree:
        if isinstance(value, str):
            cut = random.randint(0, len(value))
            body = random.choice([string(value), string(value[:cut]) + gap() + string(value[cut:])])
        else:
            opener, closer = random.choice(["{}", "<>"])
            body = opener + gap() + written(value, random) + closer
        body = random.choice([body, f"[{gap()}{body}]"])
        text += name + random.choice([":", ""]) + gap() + body + random.choice(",; ") + gap()
    return text


@given(TREES, st.randoms(use_true_random=False))
def test_every_spelling_of_a_message_reads_the_same(tree, random):
    assert plain(parse(written(tree, random))) == tree


@given(st.text("{}<>[]:,;\"'\\#$\n a1é\0", max_size=40))
def test_any_text_is_read_or_refused_with_a_line_that_it_has(text):
    try:
        parse(text)
    except PbtxtError as error:
        assert 1 <= error.line <= text.count("\n") + 1


def test_a_list_is_a_repeated_field():
    assert plain(parse("dims: [ -1, 3 ] dims: 4 none: []")) == [
        ("dims", "-1"),
        ("dims", "3"),
        ("dims", "4"),
    ]


def test_a_value_knows_its_line_and_whether_it_was_quoted():
    config = parse('# top\na: ${size}\n\nb { c: "${path}" }')
    assert list(config.scalars()) == [Scalar("${size}", 2, False), Scalar("${path}", 4, True)]


def test_escapes_are_decoded():
    assert parse(r'a: "\t\x41\303\251\u00e9\"\\"').text("a") == '\tAéé"\\'


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("a: 1\nb {\nc: 2\n", 2, "not closed"),
        ('a: 1\nb: "x\n', 2, "a string is not closed"),
        ("a { b: 1 >", 1, "expected a field name"),
        ("\na: [1,", 2, "the end of the file"),
        ("a {" * 10_000, 1, "nested more than"),
    ],
    ids=range(5),
)
def test_an_error_names_its_line(text, line, cause):
    with pytest.raises(PbtxtError, match=cause) as error:
        parse(text)
    assert error.value.line == line
