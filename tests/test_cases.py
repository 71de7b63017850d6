"""The cases themselves: their reference is right, and their checks can fail."""

import pytest
import torch

from cases import BY_NAME, NUMBERS, lay_out


@pytest.mark.parametrize("case", NUMBERS, ids=str)
def test_reference_gives_the_known_answer(case):
    for rank in range(4):
        assert case.expected(rank, 4).unique().tolist() == [case.on_four_ranks]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("m512", [128] * 4),
        ("m10", [3, 3, 3, 1]),
        ("m1", [1, 0, 0, 0]),
        ("m0", [0] * 4),
        ("m4097", [1025, 1025, 1025, 1022]),
    ],
)
def test_reference_has_the_known_shards(name, rows):
    assert [len(BY_NAME[name].expected(rank, 4)) for rank in range(4)] == rows


@pytest.mark.parametrize(
    ("layout", "strides"),
    [
        ("row", (5, 1)),
        ("column", (1, 3)),
        ("padded", (16, 1)),
        ("column_padded", (1, 16)),
        ("offset", (5, 1)),
        ("odd", (7, 1)),
        ("sparse", (10, 2)),
    ],
)
def test_layouts_are_what_they_say(layout, strides):
    values = torch.arange(15.0).view(3, 5).bfloat16()
    view = lay_out(values, layout, "cpu")
    assert torch.equal(view, values)
    assert view.stride() == strides
    assert (view.data_ptr() % 16 != 0) == (layout == "offset")


def test_check_sees_one_wrong_element_and_one_stray_write():
    call = BY_NAME["odd_out_padded"].call()
    out = call.options["out"].copy_(call.expected)
    call.check(out)
    out._base[out.storage_offset() + out.shape[1]] = 0
    with pytest.raises(AssertionError, match="1 elements outside"):
        call.check(out)
    out[5, 7] = torch.nan
    with pytest.raises(AssertionError, match=r"1 of \d+ elements are wrong.*at \(5, 7\)"):
        call.check(out)
