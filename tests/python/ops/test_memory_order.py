"""A result lies in memory as PyTorch's does, which decides `view` and seeded random draws."""

import pytest

from .harness import check, check_eagerly

HEADS = "q = torch.stack([cube, deck[:, :3, :4]]).transpose(1, 2)"


def with_strides(source):
    *statements, result = source.split("; ")
    return "; ".join([*statements, f"t = {result}", "t, t.stride()"])


@pytest.mark.parametrize(
    "source",
    [
        "regulars.inverse()",
        "linalg.solve(regular, z)",
        "linalg.solve(regulars, cube[:, 0])",
        "linalg.cholesky(regular @ regular.T)",
        "linalg.cholesky(regular @ regular.T, upper=True)",
        "cube.mT.flip(0)",
        "x.T.sort(1)[0]",
        "x.T.argsort(0)",
        "p.T.lgamma()",
        "F.logsigmoid(x.T)",
        "F.rms_norm(x.T, (3,))",
        "F.layer_norm(x.T, (3,))",
        "x.T.index_add(1, order, y.T)",
        "x.T.index_fill(1, i, 2)",
        f"{HEADS}; F.scaled_dot_product_attention(q, q, q)",
        f"{HEADS}; F.scaled_dot_product_attention(q, q, q[..., :2])",
        "F.scaled_dot_product_attention(cube.transpose(0, 1), a, a)",
    ],
)
def test_a_native_op_has_pytorchs_strides(source):
    check(with_strides(source))


def test_nonzero_gives_contiguous_columns():
    assert check_eagerly(with_strides("x.nonzero()")) == {}


@pytest.mark.parametrize(
    "source",
    [
        "F.conv2d(image, cube[None, :, :2, :2].repeat(3, 1, 1, 1))",
        "F.max_pool2d(image, 2, 1)",
        "F.adaptive_avg_pool2d(image, 2)",
        "F.group_norm(image, 1)",
        "F.rms_norm(image, (4,))",
        "F.batch_norm(image, weights[:2], weights[:2])",
        "F.pad(image, (1, 1, 1, 1), 'replicate')",
    ],
)
def test_a_channels_last_image_stays_so(source):
    image = "image = torch.stack([cube, -cube], -1).movedim(-1, 1)"
    check_eagerly(with_strides(f"{image}; {source}"))
