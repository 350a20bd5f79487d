"""Every public function and method of Paddle's that takes a float tensor, on lazy logits."""

import functools
import inspect
import itertools
import operator

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

import paddle_tp as tp
from paddle_tp._tree import leaves
from paddle_tp.fuse.lazy import is_lazy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
WIDTH = 4
SHAPES = [(WIDTH,), (WIDTH,) * 2, (WIDTH,) * 3, (WIDTH,) * 4]  # of the tokens
# Each with the number of its functions that a CPU runs on float tensors.
MODULES = {
    paddle: 387,
    F: 120,
    paddle.Tensor: 505,
    paddle.linalg: 39,
    paddle.fft: 20,
    paddle.signal: 1,
    paddle.special: 3,
    paddle.compat: 9,
    paddle.compat.nn.functional: 5,
    paddle.autograd: 1,
    paddle.geometric: 7,
    paddle.metric: 1,
    paddle.incubate: 6,
    paddle.incubate.nn.functional: 3,
}
TENSOR_NAMES = """x y z a b A B input input1 input2 x1 x2 other logit logits label target tensor
    data self value values weight vec mat2 tensor1 tensor2 anchor positive negative variance query
    key end src source test_x condition tau updates sorted_sequence grad"""
TENSORS = set(TENSOR_NAMES.split())
FIRST = TENSORS - {"condition", "value", "key", "end"}
OTHERS = {
    "axis dim dimension start source_axis axis0 axis1 dim0 dim1 dim2 axis2 offset": 0,
    "k n num shifts repeats step length p q alpha beta value fill_value max_norm mean std": 1,
    "num_or_sections num_or_indices chunks split_size_or_sections kernel_size kernel_sizes": 2,
    "output_size groups upscale_factor downscale_factor size seg_num n_fft frame_length": 2,
    "hop_length": 2,
    "axes starts": [0],
    "ends strides repeat_times": [1],
    "shape normalized_shape": [-1, WIDTH],
    "dtype": "float64",
    "pad": [1, 1],
}
VALUES = {name: value for names, value in OTHERS.items() for name in names.split()}
# These write files, never return, or give memory that was not written.
LEFT_OUT = {"save", "load", "batch", "summary", "flops", "empty_like", "new_empty", "backward"}

COMPILED = "numpy clone detach detach_ contiguous is_contiguous stride element_size"
PROPERTIES = "shape ndim size strides T mT itemsize stop_gradient is_leaf data"
OPERATORS = "add sub mul truediv floordiv mod pow matmul lt le eq ne gt ge"

IDS, GRID = np.arange(WIDTH), np.zeros((WIDTH, WIDTH), "int64")
# The arguments after the first, where their names do not tell. `...` stands for the logits.
SPECIAL = {
    "as_strided": ([2, 2], [1, 1]),
    "bucketize": (IDS.astype("float32"),),
    "searchsorted complex polar": (...,),
    "randint_like": (0, 5),
    "new_full": ([2], 3.0),
    "new_ones new_zeros split_with_sizes": ([1, 3],),
    "to_sparse_coo": (2,),
    "fill_diagonal_tensor fill_diagonal_tensor_": (IDS.astype("float32"),),
    "segment_sum segment_mean segment_min segment_max": (IDS // 2,),
    "send_u_recv graph_send_recv": (IDS, IDS // 2),
    "send_ue_recv send_uv": (..., IDS, IDS // 2),
    "accuracy": (IDS[:, None],),
    "cross_entropy nll_loss multi_margin_loss": (IDS,),
    "softmax_with_cross_entropy dice_loss": (IDS[:, None],),
    "cosine_embedding_loss": (..., IDS * 0 + 1),
    "diagonal_scatter mv prelu": (IDS.astype("float32"),),
    "select_scatter": (IDS.astype("float32"), 0, 0),
    "slice_scatter": (..., [0], [0], [WIDTH], [1]),
    "group_norm geometric_ pow_": (1,),
    "index_add index_add_": (IDS, 0, ...),
    "index_put index_put_": ((IDS,), ...),
    "index_sample multi_label_margin_loss": (GRID,),
    "layer_norm rms_norm": ([WIDTH],),
    "masked_scatter masked_scatter_": (GRID == 0, ...),
    "moveaxis": (0, 1),
    "permute": ([1, 0],),
    "view": ([-1, WIDTH],),
    "put_along_axis put_along_axis_": (GRID, ..., 0),
    "take_along_axis take_along_dim": (GRID, 0),
    "scatter_": (IDS, ...),
    "scatter_nd_add": (IDS[:, None], ...),
    "scatter_add scatter_add_": (0, GRID, ...),
    "scatter_reduce": (0, GRID, ..., "sum"),
    "scaled_dot_product_attention": (..., ...),
    "interpolate upsample": (None, 2),
    "lp_pool1d lp_pool2d": (2, 2),
    "zeropad2d": ([1, 1, 1, 1],),
}
SPECIAL = {name: value for names, value in SPECIAL.items() for name in names.split()}
CTC = [([[1, 2]], "int32"), ([WIDTH], "int64"), ([2], "int64")]
WHOLE_CALLS = {
    "einsum": lambda z: paddle.einsum("ij,jk->ik", z, z),
    "where": lambda z: paddle.where(z > 0.2, z, -z),
    "embedding": lambda z: F.embedding(paddle.to_tensor(IDS), z),
    "multiplex": lambda z: paddle.multiplex([z, z], paddle.to_tensor(IDS[:, None] % 2)),
    "to_tensor": paddle.to_tensor,
    "asarray": paddle.asarray,
    "from_dlpack": lambda z: paddle.from_dlpack(z.detach()),
    "normal": lambda z: paddle.normal(z, z),
    "cross": lambda z: paddle.cross(z[:, :3], z[:, 1:]),
    "as_complex": lambda z: paddle.as_complex(z[:, :2]),
    "meshgrid": lambda z: paddle.meshgrid(z[0], z[1]),
    "vander": lambda z: paddle.vander(z[0]),
    "combinations": lambda z: paddle.combinations(z[0]),
    "cartesian_prod": lambda z: paddle.cartesian_prod([z[0], z[1]]),
    "batch_norm": lambda z: F.batch_norm(z, z[0].detach(), z[1].detach(), z[2], z[3]),
    "stft": lambda z: paddle.signal.stft(z, 2, 1),
    "cholesky": lambda z: paddle.linalg.cholesky(z @ z.T + paddle.eye(WIDTH)),
    "householder_product": lambda z: paddle.linalg.householder_product(z, z[0]),
    "affine_grid": lambda z: F.affine_grid(z[None, :2, :3], [1, 1, 2, 2]),
    "grid_sample": lambda z: F.grid_sample(z[None, None], z[None, None, :, :2]),
    "fold": lambda z: F.fold(z[None], 3, 2),
    "log_loss": lambda z: F.log_loss(z[:, :1], z[:, 1:2]),
    "npair_loss": lambda z: F.npair_loss(z, z, z[0]),
    "increment": lambda z: paddle.increment(z[0, :1]),
    "scatter_nd": lambda z: paddle.scatter_nd(paddle.to_tensor(IDS[:, None]), z, z.shape),
    "ctc_loss": lambda z: F.ctc_loss(z[:, None], *(paddle.to_tensor(x, dtype) for x, dtype in CTC)),
    "bilinear": lambda z: F.bilinear(z, z, z[None]),
    "item": lambda z: z.item(1),
    "dim": lambda z: z.dim(),
    "apply": lambda z: z.detach().apply(paddle.sin),
    "apply_": lambda z: z.detach().apply_(paddle.sin),
    "where_": lambda z: paddle.where_(z > 0.2, z, -z),
    "resize_": lambda z: z.detach().resize_([2, 2]),
    "binomial": lambda z: paddle.binomial(paddle.full(z.shape, 5), z),
    "log_normal": lambda z: paddle.log_normal(z, z),
    "view_as_complex": lambda z: paddle.view_as_complex(z[:, :2]),
    "lu_unpack": lambda z: paddle.linalg.lu_unpack(z, paddle.arange(1, 5, dtype="int32")),
    "lu_solve": lambda z: paddle.linalg.lu_solve(z, z, paddle.arange(1, 5, dtype="int32")),
    "ormqr": lambda z: paddle.linalg.ormqr(z, z[0], z),
    "hsigmoid_loss": lambda z: F.hsigmoid_loss(z, paddle.arange(WIDTH), WIDTH + 1, z),
    "max_unpool1d": lambda z: F.max_unpool1d(z[None], paddle.to_tensor(GRID[None], "int32"), 2),
    "grad": lambda z: paddle.grad(z.sin(), z),
    "jacobian": lambda z: paddle.autograd.jacobian(z.sin(), z, 0)[:],
}
COMPARISONS = """equal_ not_equal_ less_ less_than_ less_equal_ greater_than_ greater_equal_
    logical_and_ logical_or_ logical_xor_"""
for _name in COMPARISONS.split():
    WHOLE_CALLS[_name] = lambda z, name=_name: getattr(z.detach(), name)(z * 2)


def given(value, z):
    if isinstance(value, tuple):
        return tuple(given(item, z) for item in value)
    return (
        z if value is ... else paddle.to_tensor(value) if isinstance(value, np.ndarray) else value
    )


def arguments(function, z):
    """Its required arguments by their names, or None if one is unknown."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return [z]
    if not parameters or parameters[0].name not in {*FIRST, "args", "inputs"}:
        return None
    found = [z]
    for each in parameters[1:]:
        if each.default is not each.empty or each.kind > each.POSITIONAL_OR_KEYWORD:
            break
        if each.name in ("index", "indices", "mask"):
            found.append(paddle.arange(WIDTH) if each.name != "mask" else z > 0.3)
        elif each.name == "perm":
            found.append(list(range(z.ndim))[::-1])
        elif each.name in VALUES or each.name in TENSORS:
            found.append(VALUES.get(each.name, z))
        else:
            return None
    return found


def spellings(name, function):
    if name in SPECIAL:
        return [lambda z: function(z, *given(SPECIAL[name], z))]
    if name in WHOLE_CALLS:
        return [WHOLE_CALLS[name]]

    def with_another(z):
        return function(z, z)

    def plain(z):
        return function(*arguments(function, z))

    def on_a_list(z):
        return function([z, z])

    takes_tensor = arguments(function, paddle.ones([1])) is not None
    return [plain, with_another, on_a_list] if takes_tensor else []


def method(name):
    def call(z, *args):
        return getattr(z, name)(*args)

    call.__wrapped__, call.__name__ = getattr(paddle.Tensor, name), name
    return call


def attribute(module, name):
    """Looked up in each call, as in a model's code."""
    return functools.wraps(getattr(module, name))(lambda *args: getattr(module, name)(*args))


def public_functions(module):
    if module is not paddle.Tensor:
        names = [name for name in module.__all__ if inspect.isroutine(getattr(module, name))]
        return {name: attribute(module, name) for name in names}
    names = [name for name, x in vars(module).items() if inspect.isroutine(x) and name[0] != "_"]
    # A compiled method has no signature, and crashes the process on wrong arguments.
    names = [name for name in names if inspect.isfunction(vars(module)[name])]
    found = {name: method(name) for name in names}
    for name in COMPILED.split():
        found[name] = lambda x, name=name: getattr(x, name)()
    for name in PROPERTIES.split():
        found[name] = lambda x, name=name: getattr(x, name)
    found["copy_"] = lambda x: paddle.zeros(x.shape).copy_(x, False)
    found["setitem"] = lambda x: (y := paddle.zeros(x.shape), operator.setitem(y, ..., x))
    for name in OPERATORS.split():
        binary = getattr(operator, name)
        found[f"real {name} lazy"] = lambda x, f=binary: f(paddle.ones(x.shape), x)
        found[f"lazy {name} scalar"] = lambda x, f=binary: f(x, np.float32(2))
        found[f"scalar {name} lazy"] = lambda x, f=binary: f(np.float64(2), x)
    protocols = [abs, len, list, np.asarray, operator.neg, operator.pos, paddle.is_tensor]
    found |= {f.__name__: lambda x, f=f: f(x) for f in protocols}
    return found | {"str": lambda x: str(x.detach()), "format": lambda x: f"{x[0, 0]:.3f}"}


class Head(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.config = {"vocab_size": WIDTH}
        self.weight = self.create_parameter([3, WIDTH])
        self.weight.set_value(np.random.default_rng(0).random((3, WIDTH), "float32") / 2)

    def forward(self, hidden, use):
        return use(hidden @ self.weight)


def outcome(model, function, shape, after=False):
    """The values that the function gives, and which of them have gradients."""
    hidden = paddle.to_tensor(np.random.default_rng(1).random((*shape, 3), "float32") / 2)
    paddle.seed(0)
    if after:
        model(hidden, (kept := []).append)
        result = function(kept[0])
    else:
        result = model(hidden, function)
    assert not any(leaves(result, is_lazy))
    found = list(
        leaves(result, lambda x: isinstance(x, paddle.Tensor | np.ndarray | int | float | str))
    )
    found = [x.to_dense() if paddle.is_tensor(x) and x.is_sparse() else x for x in found]
    values = [np.array(x) for x in found]
    return values, [x.stop_gradient for x in found if paddle.is_tensor(x)]


def assert_same(actual, expected):
    """A fused loss, and `lstsq` from run to run, differ by rounding."""
    assert actual[1] == expected[1]
    for x, y in zip(actual[0], expected[0], strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if x.dtype.kind == "f":
            np.testing.assert_allclose(x, y, 1e-5, 1e-5)
        else:
            np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_each_function_gives_the_stock_result_inside_forward_and_after_it(module):
    stock, model, tried, failures = Head(), Head(), [], []
    tp.patch(model)
    for name, function in public_functions(module).items():
        if name in LEFT_OUT:
            continue
        for use, shape in itertools.product(spellings(name, function), SHAPES):
            try:
                expected = outcome(stock, use, shape)
            except Exception:  # these arguments do not suit it
                continue
            tried.append(name)
            for after in (False, True):
                try:
                    assert_same(outcome(model, use, shape, after), expected)
                except Exception as error:
                    failures.append(f"{name}, {after=}: {type(error).__name__}: {error}"[:300])
            break
    assert not failures, "\n".join(failures)
    assert len(tried) >= MODULES[module]
