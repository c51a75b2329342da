import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from winnow_attention.sampling.index_list import IndexList

seeded = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def named(text, count=10):
    parsed = IndexList.parse(text, "dense_layers")
    return [index for index in range(count) if parsed.includes(index, count)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        (" [ ] ", []),
        ("0-2, 7, -1", [0, 1, 2, 7, 9]),
        ("0 1\t2\n3", [0, 1, 2, 3]),
        ("1; 3,, 5,", [1, 3, 5]),
        ("[0, 1], (4)", [0, 1, 4]),
        ("0 - 2", [0, 1, 2]),
        ("0 -2", [0, 8]),
        ("1\u20133, \u22121", [1, 2, 3, 9]),
        ("\uff11\uff0c\uff12", [1, 2]),
        ("1..3", [1, 2, 3]),
        ("7 to -2", [7, 8]),
        ("-3--1", [7, 8, 9]),
        ("-3 - -2", [7, 8]),
        ("8-99999999999999999999999", [8, 9]),
        ("-99--9", [0, 1]),
        ("10, -11", []),
    ],
)
def test_lists_read_as_they_are_meant(text, expected):
    assert named(text) == expected


@pytest.mark.parametrize("text", ["3-x", "3-", "-", "1.5", "0:3", "5-2", "-1--3", "-1-5", "1-2-3", "all", "9" * 5000])
def test_a_bad_list_names_the_input_and_shows_a_good_one(text):
    with pytest.raises(ValueError, match=r"^dense_layers: .{,200}'0-2, 7, -1'"):
        named(text)


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19), st.integers(0, 2)), max_size=5),
    st.sampled_from([",", ", ", " ", ";", " ,\n"]),
    st.sampled_from(["-", " - ", "\u2013", ".."]),
)
def test_any_spelling_of_ranges_names_their_members(ranges, separator, dash):
    items, expected = [], set()
    for a, b, ends_from_the_back in ranges:
        first, last = sorted((a, b))
        expected.update(range(first, last + 1))
        items.append(f"{first - 20 * (ends_from_the_back > 1)}{dash}{last - 20 * (ends_from_the_back > 0)}")
    assert named(separator.join(items), 20) == sorted(expected)


@seeded
@given(st.text("0123456789-, .;x[\u2013\u00b2\u0663", max_size=12))
def test_any_text_is_read_or_refused_by_name(text):
    try:
        parsed = IndexList.parse(text, "dense_steps")
    except ValueError as error:
        assert str(error).startswith("dense_steps: ")
    else:
        assert IndexList.parse(",".join(f"{first}-{last}" for first, last in parsed.ranges), "again") == parsed
