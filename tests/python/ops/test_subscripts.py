"""Every form of subscript reads and writes the elements that it does in PyTorch."""

import pytest

from .harness import check, check_eagerly

VIEWS = [
    "1",
    "-2",
    "i % 2",
    "1, 2",
    "-1, 0, -4",
    ":, 1",
    ":, j",
    "0, i, j",
    ":",
    "1:",
    "..., 1:-1",
    "::2, :, 1::3",
    ":, 5:99",
    ":, -99:2",
    "None",
    "None, 1, None, ..., None",
    "...",
    "()",
    "..., 0",
    "1:1, 2:0",
    "-1:, None, -2",
    "0, ..., 1, 2",
    "..., None, 1:3",
]
PICKS = [
    "[1, 0]",
    "[]",
    ":, [2, -3]",
    ":, range(2)",
    "[[0], [1]], [0, 2]",
    "[0, 1], :, [3, 1]",
    "0, :, [3, 1]",
    ":, (0, 2)",
    ":, [i]",
    ":, order",
    ":, order.int()",
    ":, order[:, None], orders",
    "[True, False]",
    "True",
    "False",
    "0, True",
    "..., None, [1]",
]
# The values of these decide the shape of the result.
READS = [":, mask", ":, row_mask", ":, row_mask, 1:", ":, :i", ":, i:, j:", "cube > 0", "s > 0"]
ALL = VIEWS + PICKS + READS


@pytest.mark.parametrize("key", ALL)
def test_reading(key):
    check(f"cube[{key}]", reads_values=key in READS)


@pytest.mark.parametrize("key", ALL)
@pytest.mark.parametrize("write", ["= 2", "= s", "= cube[{}] * 3", "+= 1", "*= s"])
def test_writing(key, write):
    check(f"t = cube * 1; t[{key}] {write.format(key)}; t", reads_values=key in READS)


@pytest.mark.parametrize("key", ALL)
def test_only_views_share_memory_with_their_base(key):
    check(f"t = cube * 1; t[{key}].mul_(2); t", reads_values=key in READS)


@pytest.mark.parametrize(
    "source",
    [
        "t = x * 1; t[0] = v[None, None]; t",
        "t = x * 1; t[0, 0] = one; t",
        "t = x * 1; t[:, 0] = n[:, 1]; t",
        "n[0] = 2.7; n[1] = x.detach()[0] * 5; n",
        "mask[0] = 2; mask",
        "t = w * 1; t[rows] += z[0]; t",
        "x[rows, columns]",
    ],
)
def test_values_broadcast_and_convert(source):
    check(source)


@pytest.mark.parametrize(
    "key",
    [
        "np.int64(1)",
        "0, np.int32(1) : np.int64(3)",
        "[np.int64(1)], 0",
        "np.array([[1], [0]])",
        ":, np.arange(3) > 0",
    ],
)
def test_numpy_integers_are_native_indices(key):
    assert check_eagerly(f"cube[{key}]") == {}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "key", ["np.array([1, 0], np.int16)", "[i, j]", "[slice(None), 1]", "mask.byte()"]
)
def test_other_forms_are_left_to_pytorch(key):
    assert check_eagerly(f"x[{key}]") != {}
