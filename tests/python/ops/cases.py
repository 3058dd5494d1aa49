"""Calls of every native op: names as the op table spells them, and the arguments to try.

`sum` is torch.sum and Tensor.sum, `.view` is only a method, and `add+` includes Tensor.add_.
"""

REAL = ["wide", "strided", "s"]
PAIRS = ["x, y", "wide, unit", "x, v", "column, v", "s, x"]
WITH_NUMBER = [*PAIRS, "x, 1.5", "x, 2"]
SAME_SHAPE = ["x, y", "x, v", "wide, unit"]
IN_PLACE = [*SAME_SHAPE, "x, 1.5"]
LOGICAL = ["mask, other_mask", "n, k"]
REDUCE = ["cube", "cube, 1", "cube, (0, -1), True", "wide, dim=-1, keepdim=True", "strided, 0", "s"]
ALONG = ["cube, 1", "wide, -1", "strided, 0", "s, 0"]
BORDERS = ["reflect", "replicate", "circular"]
REDUCTIONS = ["", ", reduction='sum'", ", reduction='none'"]


def losses(*arguments):
    return [call + reduction for call in arguments for reduction in REDUCTIONS]


ELEMENTWISE = {
    "neg+ negative+ .__neg__ abs+ absolute+ .__abs__ sign+ sgn+ square+ relu+ round+ floor+ ceil+ "
    "trunc+ fix+ positive .__pos__": [*REAL, "n"],
    "frac+ exp+ exp2+ special.exp2 expm1+ special.expm1 sin+ cos+ atan+ arctan+ sinh+ cosh+ tanh+ "
    "F.tanh asinh arcsinh erf+ special.erf erfc+ special.erfc sigmoid+ special.expit F.sigmoid "
    "nan_to_num+": REAL,
    "reciprocal+ sqrt+ rsqrt+ log+ log2+ log10+ log1p+ special.log1p tan+ asin+ arcsin+ acos+ "
    "arccos+ atanh arctanh": ["unit"],
    "lgamma special.gammaln": ["unit", "above_one * 20", "k"],
    "deg2rad rad2deg": ["x", "n"],
    "acosh arccosh": ["above_one"],
    # PyTorch has no gradient for these in place.
    ".asinh_ .arcsinh_ .atanh_ .arctanh_": ["unit.detach()"],
    ".acosh_ .arccosh_": ["above_one.detach()"],
    "exp sqrt sigmoid": ["k"],
    "isnan isinf isfinite": ["x.detach().log() / (n % 2)", "n"],
    "logical_not+ bitwise_not+ .__invert__": ["mask", "n"],
    "add .__add__ .__radd__ sub subtract .__sub__ .__rsub__ torch.rsub mul multiply .__mul__ "
    ".__rmul__": [*WITH_NUMBER, "n, k", "n32, 2", "n, x", "n, 0.5"],
    ".add_ .__iadd__ .sub_ .subtract_ .__isub__ .mul_ .multiply_ .__imul__": [*IN_PLACE, "n, k"],
    "add+ sub+ subtract+": ["x, y, alpha=2", "x, v, alpha=-0.5", "n, k, alpha=3"],
    "div+ divide+ true_divide+ .__div__ .__truediv__ .__itruediv__": ["x, p", "x, 3", "wide, unit"],
    "div .__rtruediv__": ["k, 2", "p, q", "p, 1", "k, k"],
    "div+ divide+": [f"x, p, rounding_mode={mode!r}" for mode in (None, "floor", "trunc")],
    "floor_divide+ .__floordiv__ .__ifloordiv__": ["n, 3", "n, -k", "x.detach(), 0.7"],
    "remainder+ .__mod__ .__imod__ fmod+": ["n, 3", "n, -k", "x, 0.7", "x, p"],
    ".__rfloordiv__ .__rmod__": ["k, 7"],
    "pow+ .__pow__ .__ipow__": ["p, x", "k, 2", "k, k"]
    + [f"p, {exponent}" for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)],
    ".__rpow__": ["x, 2", "k, 2"],
    "torch.add torch.sub torch.mul torch.div torch.pow": ["2, p"],
    "torch.floor_divide torch.remainder": ["5, k"],
    "torch.bitwise_and torch.bitwise_or torch.bitwise_xor": ["5, k"],
    "atan2+ arctan2+ hypot+ copysign+": SAME_SHAPE,
    "logaddexp maximum minimum max min": PAIRS,
    "xlogy+ special.xlogy": ["x, p", "x, 2"],
    "eq+ .__eq__ ne+ not_equal+ .__ne__ lt+ less+ .__lt__ le+ less_equal+ .__le__ gt+ greater+ "
    ".__gt__ ge+ greater_equal+ .__ge__": ["n, k", "n, 1", "x.detach(), 0.1"],
    "logical_and+ logical_or+ logical_xor+ bitwise_and+ .__and__ .__iand__ .__rand__ bitwise_or+ "
    ".__or__ .__ior__ .__ror__ bitwise_xor+ .__xor__ .__ixor__ .__rxor__": LOGICAL,
    "torch.where": ["mask, x, v", "mask, x, 0", "mask, 1.5, n", "mask, 1, 0.5", "mask, 1, 0"],
    "isclose": ["x, x + 1e-7", "x, y, 0.5, 0.5", "x / (n % 2), y / (n % 2)"],
    ".where": ["x, mask, y", "x, mask, 2"],
    "clamp+ clip+": ["x, -0.5, 0.5", "x, min=0", "x, max=0", "n, 1, 5", "x, -p, q", "x, max=v"],
    "clamp": ["n, 0.5", "x, p, -q"],
    "clamp_min+ clamp_max+": ["x, 0.2", "x, v"],
    "lerp+": ["x, y, 0.3", "x, v, 0.8", "x, y, p"],
    "addcmul+ addcdiv+": ["x, y, p", "x, v, p, value=-0.5"],
    "masked_fill+": ["x, mask, -2", "x, mask[0], s", "n, mask, 1.7"],
    "nan_to_num": ["x.detach().log() / (n % 2), 1.0, 2.0, 3.0"],
}

ATTRIBUTES = {
    ".shape .size .stride .dim .ndim .ndimension numel .nelement .dtype .element_size .itemsize "
    ".device .layout is_floating_point is_complex .is_cpu .is_cuda .is_meta .is_mps .is_nested "
    ".is_quantized .is_sparse .is_xpu .is_contiguous .requires_grad": ["x", "x.t()", "n", "s"],
    ".size .stride": ["x, 0", "x, dim=-1"],
    ".__len__": ["x"],
    "torch.result_type": ["n, 1.5", "n32, i"],
    ".bool .int .long .float .double .cpu .contiguous clone detach": [
        "x * 3",
        "x.t()",
        "n",
        "mask",
    ],
    ".to": ["x, torch.float64", "x, 'cpu'", "x, dtype=torch.int64", "x, x.device, n.dtype"]
    + ["x, x.dtype, copy=True"],
    ".to .type_as": ["n, x"],
    ".type": ["n, torch.float32", "x, torch.DoubleTensor", "mask, torch.LongTensor"],
}

FACTORIES = {
    ".new": ["x, [1, 2.5]", "n, [[1], [2]]", "x, 0", "n, 2, 0", "x, empty.shape"],
    "torch.zeros torch.ones": ["2, 3", "(2,), dtype=torch.int32", "size=[], device='cpu'"],
    "torch.zeros_like torch.ones_like": ["x", "n", "x.t(), dtype=torch.bool"],
    ".new_zeros .new_ones": ["x, 2, 3", "n, (2,)"],
    "torch.empty": ["0, 3"],
    "torch.empty_like": ["empty"],
    ".new_empty": ["x, 0"],
    "torch.full": ["(2, 3), 1.5", "[2], 7", "(), True", "(2,), -inf, dtype=torch.float64"],
    "torch.full_like": ["x, 2", "n, 2.5"],
    ".new_full": ["n, (2,), 3"],
    "torch.scalar_tensor": ["2"],
    "torch.eye": ["3", "2, 4, dtype=torch.int64"],
    "torch.arange": ["4", "2, 9, 3", "5, 0, -2", "0.1, 1, 0.25", "3, dtype=torch.float64", "0"],
    "torch.linspace": ["-1, 2, 7"],
    "torch.tensor torch.as_tensor": ["1.5", "[[1, 2], [3, 4]]", "[True, 2]", "[]", "(1, 2.5)"]
    + ["[1.5], dtype=torch.int64", "[s.detach(), 2, i]", "[[i], [j]]"],
    "torch.as_tensor": ["x", "n, dtype=torch.float32"],
    ".new_tensor": ["x, [1, 2]"],
}

INDEXING = {
    ".fill_diagonal_": ["x, 2", "n.T, 0"],
    ".__getitem__": ["x, 1"],
    ".__setitem__": ["n, 1, 5"],
    "index_select": ["x, 0, rows", "cube, -1, columns", "x, 1, i"],
    "gather": ["x, 0, grid", "x, -1, orders"],
    "take": ["x, grid"],
    "take_along_dim": ["x, orders, 1", "x, grid[:, :1], 0", "x, rows"],
    "scatter+": ["x, 1, orders, y", "x, 0, grid, 2.5", "x, 1, orders[:2, :2], y.detach()"],
    "scatter_add+": ["x, 0, grid, y[:2]"],
    "index_add+": ["z, 1, rows, z", "x, 0, order, y, alpha=2"],
    "index_copy+": ["x, 0, order, y"],
    "index_fill+": ["x, 1, classes, -1"],
    "index_put+": ["x, (order,), y", "x, (rows, columns), z[0], True"],
    ".fill_": ["x, 2", "x, s"],
    ".zero_": ["x"],
    ".copy_": ["x, v", "x, n"],
}

SHAPES = {
    ".view .reshape": ["cube, 6, 4", "cube, (-1,)", "one, ()"],
    "reshape": ["strided, (2, 6)"],
    ".view_as .reshape_as": ["x, gates3[:, 0]"],
    ".expand": ["column, 2, -1, 4"],
    "broadcast_to": ["v, (2, 4)"],
    ".expand_as": ["v, x"],
    "torch.broadcast_tensors": ["column, v, s", "x"],
    "flatten": ["cube", "cube, 1", "cube.mT, 0, 1", "s", "v"],
    "ravel t": ["x", "strided", "v"],
    "torch.atleast_1d torch.atleast_2d": ["s", "v", "cube"],
    "unflatten": ["x, 1, (2, -1)"],
    "squeeze+": ["column[None]", "column, 1", "column, 0"],
    "squeeze": ["column[None], (0, 1)"],
    "unsqueeze+": ["x, -1", "s, 0"],
    "transpose swapdims swapaxes movedim moveaxis": ["cube, 0, -1", "cube, 2, 1"],
    ".T .mT": ["x"],
    "permute": ["cube, (2, 0, 1)"],
    "select": ["cube, 1, -1", "cube, 1, i"],
    "narrow": ["cube, 2, 1, 2"],
    "diagonal": ["x", "cube, 1, 1, 2"],
    ".unfold": ["wide, 1, 5, 3"],
    "split": ["wide, 10, 1", "x, [1, 2]"],
    "chunk": ["wide, 4, -1", "x, 5"],
    "unbind": ["x", "cube, 1"],
    ".__reversed__ .__iter__": ["x"],
    "torch.cat torch.concat torch.concatenate": ["[x, y, empty]", "(x, column, n), dim=1"],
    "torch.stack": ["[s, r]", "[x, y], -1"],
    "torch.vstack torch.hstack": ["[u, v]", "[x, y]", "[s, r]"],
    "flip": ["cube, (0, 2)"],
    ".repeat": ["x, 2, 1, 3", "column, (1, 2)", "x, 1, 1"],
    "tile": ["x, (2,)"],
    "repeat_interleave": ["x, 2", "x, 3, 0"],
    "roll": ["x, 5", "cube, (1, -2), (0, 2)", "x, 0, 1"],
    "F.pad": ["x, (1, 2)", "cube, (2, -1, -1, 1), value=3.0"]
    + [f"{x}, {mode!r}" for x in ("x, (1, 3)", "cube, (2, 0, 1, 2)") for mode in BORDERS],
    "torch.meshgrid": ["v, w, indexing='ij'", "[x[:, 0], u, one], indexing='ij'"],
    "diff": ["x", "n, dim=0", "one"],
    "fliplr flipud": ["x", "cube"],
    "diag": ["v", "v, -1", "x, 1"],
    "diag_embed": ["x, 1"],
    "tril+ triu+": ["x", "cube, 1", "mask, -1"],
}

STATISTICS = {
    "sum mean amax amin var std": REDUCE[:2] + REDUCE[3:5],
    "sum mean amax amin": [REDUCE[2], "s"],
    "sum": ["mask", "n32, 0", "n, dtype=torch.float64", "x, axis=0, keepdims=True", "empty, 0"],
    "prod": ["x", "cube, 1", "x, 0, True", "k, 1"],
    "any all": ["mask", "mask, 1", "n, (0, 1), True"],
    "_is_all_true": ["mask"],
    "count_nonzero": ["n", "mask, 0"],
    "argmax argmin max min": ["cube", "cube, 1", "wide, -1, True", "n, 0", "s, 0"],
    "var std": ["x, False", "x, 1, False, True", "cube, (0, 2), correction=2"],
    "norm": ["cube", "x, 1", "x, 3, 1", "x, inf, 0, True", "x, -inf", "cube, dim=(0, 1)"],
    "linalg.norm linalg.vector_norm": ["cube", "v, 1", "x, 2, 1", "x, dim=0, keepdim=True"],
    "F.pairwise_distance": ["x, v", "x, y, 1.0, keepdim=True"],
    "torch.var_mean torch.std_mean": ["x", "cube, 1, False, True"],
    "nansum": ["x.masked_fill(mask, nan)", "x.masked_fill(mask, nan), 1, True", "n, 0"],
    "torch.cdist": ["x, y", "cube, x, 1.0"],
    "dist": ["x, v", "x, y, 1"],
    "logsumexp special.logsumexp": [*ALONG, "cube, (0, 2), True", "n, 0"],
    "softmax special.softmax F.softmax log_softmax special.log_softmax F.log_softmax F.softmin "
    "cumsum+ cumprod": ALONG,
    "F.softmax F.log_softmax F.softmin": ["x", "cube", "v"],
    "softmax cumsum cumprod": ["k, 1, dtype=torch.float64"],
    "cumsum cumprod": ["n32, 1", "mask, 0"],
    "sort argsort": ["wide", "cube, 1, True", "n, dim=0, stable=True", "n, -1, True", "s"],
    "cummax cummin": [*ALONG, "k, 1"],
    "topk": ["wide, 3", "cube, 2, 1, False"],
}

LINALG = {
    "matmul .__matmul__ linalg.matmul": ["u, v", "x, v", "v, z", "x, z", "cube, z", "cube, deck"]
    + ["strided, z", "wide, unit.T", "n, k.T", "empty, z"],
    ".__rmatmul__": ["z, x"],
    "dot outer ger": ["u, v"],
    "mv": ["x, v"],
    "mm": ["x, z"],
    "bmm": ["cube, deck"],
    "addmm+": ["x, y, a", "x, y, a, beta=0.5, alpha=2"],
    "addmv+": ["w, x, v"],
    "baddbmm+": ["cube, cube, regulars"],
    "torch.einsum": [
        "'ij,jk->ik', x, z",
        "'ij,jk', x, z",
        "'ii', a",
        "'ii->i', a",
        "'i,j->ji', w, v",
        "'...ij, ...jk -> ...ki', cube, deck",
        "'...j,j', cube, v",
        "'bij,bjk,ij->bk', cube, deck, x",
        "'ij,ij->j', column, x",
        "'ij,kl->i', x, z",
        "',i', s, v",
    ],
    "cross": ["x, y, 0", "x, y"],
    "linalg.cross": ["x.T, w[None]"],
    "inner": ["u, v", "cube, x", "x, v"],
    "kron": ["u, w", "x, column"],
    "matrix_power linalg.matrix_power": ["regular / 2, 1", "regular / 2, 2", "regulars / 2, 5"],
    "F.bilinear": ["w, v, cube", "x, torch.cat([y, column], 1), deck, cube[:, 0, 0]"],
    "addr+": ["x, w, v", "x, w, v, beta=0.5, alpha=2"],
    "trace": ["x"],
    "linalg.solve": ["regular, v", "regular, z", "regulars, z", "regulars, cube[:, 0]"],
    "linalg.solve_triangular": ["regular, z, upper=True", "regular, deck, upper=False"],
    "inverse linalg.inv det linalg.det logdet": ["regular", "regulars.mT"],
    "slogdet linalg.slogdet": ["regular.roll(1, 0)", "regulars"],
    "linalg.cholesky linalg.cholesky_ex": [
        "regulars @ regulars.mT",
        "regular @ regular.T, upper=True",
    ],
}

NETWORKS = {
    "F.relu F.relu6 F.leaky_relu F.elu F.selu F.celu F.silu F.mish F.hardtanh F.hardsigmoid "
    "F.hardswish": ["wide * 4", "x * 4, inplace=True"],
    "F.gelu F.logsigmoid F.softplus F.softsign F.tanhshrink": ["wide * 4"],
    "F.leaky_relu F.elu F.celu F.softplus": ["x, 0.3"],
    "F.softplus F.hardtanh F.threshold": ["x, 0.5, 0.6"],
    "F.gelu": ["x, approximate='tanh'"],
    "F.glu": ["x", "cube, 0"],
    "F.prelu": ["x, one", "cube, w"],
    "F.linear": ["x, z.T", "cube, x, w", "v, x, w"],
    "F.dropout": ["x, 0.5, False", "x, 0.0", "x, training=False, inplace=True"],
    "F.embedding": ["grid, x", "i, x", "rows, x, 1", "rows.int(), x, -1"],
    "F.one_hot": ["grid, 3", "i, 5"],
    "F.layer_norm": ["cube, (4,), u, v", "cube, [3, 4]", "wide, (37,), eps=0.1"],
    "F.rms_norm": ["cube, (4,), u", "x, [4], eps=0.1"],
    "F.group_norm": ["deck, 2, u, v", "x, 2, eps=0.1"],
    "F.batch_norm": ["deck, weights, weights, u, v", "x, -weights, weights, eps=0.1"],
    "F.scaled_dot_product_attention": ["x, a, z", "cube, deck.mT, deck.mT, scale=0.3"],
    "F.conv1d": [
        "deck, deck[..., :2], cube[:, 0, 0]",
        "x, cube, None, 2, 3",
        "wide, cube[:, :2], dilation=3",
        "deck, a.view(4, 2, 2), u, groups=2",
        "deck, deck[..., :3], padding='same'",
    ],
    "F.conv2d": [
        "deck, cube[None]",
        "deck, gates3.view(4, 1, 3, 4), u, padding=1, groups=2",
        "deck, cube[None], padding='valid'",
        "deck[:, None], cube[:, None, :2], cube[:, 0, 0], (2, 1), (1, 2), (2, 1)",
    ],
    "F.max_pool1d F.avg_pool1d F.max_pool2d F.avg_pool2d": ["deck, 2", "deck, 3, 1"],
    "F.max_pool1d F.max_pool2d": ["deck, 3, 1, 1", "deck.detach().round(), 2, 2, 1"],
    "F.max_pool2d": ["deck[None], (2, 1), (1, 2), 0, 2"],
    "F.avg_pool2d": ["deck[None], (3, 2), 2, 1"],
    "F.adaptive_max_pool1d F.adaptive_avg_pool1d": ["wide, 5", "cube, 2", "x, 1", "x, 7"],
    "F.adaptive_max_pool2d F.adaptive_avg_pool2d": ["deck, 1", "deck, 3", "deck[None], (2, 7)"],
    "torch.rnn_tanh torch.rnn_relu": [
        "cube, x[None], [a, regular, u, v], True, 1, 0.0, True, False, False",
        "cube, cube, [a, regular, regular, a], False, 1, 0.0, True, True, False",
    ],
    "torch.gru": [
        "cube, deck[:, :2, :4], [gates3, -gates3] * 2, False, 2, 0.5, False, False, True"
    ],
    "torch.lstm": [
        "cube, (x[None], y[None]), [gates4, -gates4, bias4, bias4], True, 1, 0, True, False, False"
    ],
    "F.normalize": ["x", "cube, 1, -1"],
    "F.cosine_similarity": ["x, y", "x, v, -1"],
    "torch.rnn_tanh_cell torch.rnn_relu_cell": ["x, y, a, regular, u, v"],
    "torch.gru_cell": ["x, y, gates3, gates3.flip(0), bias3, -bias3", "x, y, gates3, gates3"],
    "torch.lstm_cell": ["x, (y, p), gates4, gates4.flip(0), bias4, 2 * bias4"],
    "F.mse_loss F.l1_loss F.smooth_l1_loss F.huber_loss": losses("x, y", "s, r"),
    "F.smooth_l1_loss": ["x, y, beta=0.4", "x, y, beta=0.0"],
    "F.huber_loss": ["x, y, delta=0.4"],
    "F.nll_loss F.cross_entropy": losses(
        "x, classes", "v, i", "cube, grid", "x, classes, weights, ignore_index=1"
    ),
    "F.cross_entropy": losses(
        "x, p", "x, p, weights, label_smoothing=0.2", "x, classes, weights, label_smoothing=0.2"
    ),
    "F.binary_cross_entropy_with_logits": losses("x, p", "x, p, weights, pos_weight=weights * 3"),
    "F.margin_ranking_loss": losses("x, y, n.sign(), 0.2"),
    "F.triplet_margin_loss": losses("x, y, p", "u, v, weights, 3.0, 1"),
    "F.poisson_nll_loss": losses("x, k", "p, q, False"),
    "F.kl_div": [f"x, p, reduction={how!r}" for how in ("none", "sum", "batchmean")]
    + ["x, y, reduction='sum', log_target=True"],
    "F.binary_cross_entropy": losses("p, q", "p, q, weights"),
}

COMPOSITES = {
    "torch.broadcast_shapes": ["(2, 1), x.shape[1:], ()", "x.shape"],
    "special.ndtr": REAL,
    "fmax fmin": [*PAIRS, "x.detach().log(), y.detach().log()"],
    "F.softshrink F.hardshrink hardshrink": ["wide", "strided, 0.2"],
    "torch.triu_indices torch.tril_indices": ["4, 4", "3, 5, 1", "5, 3, offset=-1"],
    "torch.row_stack": ["[v, x]"],
    "linalg.vecdot": ["x, v", "x, y, dim=0"],
    "torch.tensordot": ["cube, x", "cube, z, 1", "u, w, dims=0", "u, v, 1"],
    "torch.column_stack": ["[w, x, w]", "(s, r)"],
    "torch.block_diag": ["x, z, column"],
    "torch.trapezoid torch.trapz": ["cube", "x, dx=0.1, dim=0", "x, v", "x, y, dim=0"],
}

RANDOM = {
    "torch.rand torch.randn": ["()", "2, 3", "[37], dtype=torch.float64", "0"],
    "torch.rand_like torch.randn_like": ["x", "wide[:, ::2]", "n, dtype=torch.float32"],
    "torch.randint": ["5, (2, 3)", "-4, 9, ()"],
    ".uniform_ .normal_": ["weights", "wide.detach(), 1, 2.5"],
    ".exponential_ .bernoulli_": ["weights", "wide.detach(), 0.3"],
    "torch.normal": ["x.detach(), p.detach()", "wide.detach(), 0.5", "1.0, weights", "1, 2, (3,)"],
    "bernoulli": ["weights", "p.detach().t()"],
    "multinomial": ["p, 1", "weights, 1, True", "p, 6, replacement=True", "weights, 9, True"],
    "F.gumbel_softmax": ["x", "cube, 0.5, dim=1", "v, hard=True"],
    "F.dropout": ["wide, 0.3", "wide[:, ::2]", "x[:, 1]"],
}

# Values reach Python or decide a shape, so a plan made for some values does not serve others.
READS = {
    ".item .__float__ .__int__ .__bool__ is_nonzero": ["s.detach() * 3", "i", "mask[:1, 0]"],
    ".__index__": ["i", "rows[:1]"],
    ".tolist": ["strided", "n", "mask", "s", "empty"],
    ".__format__": ["s, '.2f'", "i, ''"],
    ".__contains__": ["k, 2", "k, 7"],
    "torch.searchsorted": ["v.sort()[0], x", "n[0].sort()[0], k, right=True"],
    "torch.bucketize": ["x, v.sort()[0]", "k, n[0].sort()[0], right=True"],
    "allclose": ["x, x", "x, y"],
    "equal": ["n, n", "n, k", "n, rows"],
    "masked_select": ["x, mask", "v, mask"],
    "nonzero argwhere torch.where": ["mask", "n"],
    "nonzero": ["mask, as_tuple=True"],
    "F.one_hot": ["grid"],
}


GROUPS = [ELEMENTWISE, ATTRIBUTES, FACTORIES, INDEXING, SHAPES, STATISTICS, LINALG, NETWORKS]
GROUPS += [COMPOSITES, RANDOM]
