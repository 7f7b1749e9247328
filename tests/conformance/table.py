"""Every exception to "compiles whole, and matches eager within a few roundings", with its reason."""

import fnmatch
from dataclasses import dataclass

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
HALVES = (torch.float16, torch.bfloat16)
EXACT = (torch.int64, torch.bool)


@dataclass(frozen=True)
class Rule:
    kind: str
    reason: str
    entries: str
    """Names or patterns, with spaces between. `F.` stands for `nn.functional.`."""
    dtypes: tuple = (*FLOATS, *EXACT)
    only_dynamic: bool = False
    always: bool = True
    """For a fallback: compiling whole is a failure too, unless only some arguments fall back."""
    tolerance: float = 0.0
    everywhere: bool = True
    """False if some supported release of PyTorch has no such entries."""

    @property
    def patterns(self):
        return self.entries.replace("F.", "nn.functional.").split()


# fmt: off
TABLE = [
    Rule("left out", "its result is uninitialised memory",
         "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"),
    Rule("left out", "it compiles CUDA source of its own", "jiterator_*"),

    Rule("tf32", "on a GPU, TensorRT rounds the operands of a float32 product to 10 bits",
         "addmm* addmv addbmm baddbmm bmm mm mv dot vdot matmul __rmatmul__ einsum inner tensordot cov corrcoef "
         "linalg.multi_dot linalg.matrix_power F.linear* F.bilinear F.conv* F.scaled_dot_product_attention "
         "F.multi_head_attention_forward"),
    Rule("magnified tf32", "a softmax magnifies that rounding, so twice what it does to eager is allowed",
         "F.multi_head_attention_forward", (torch.float32,)),
    Rule("late bias", "TensorRT rounds a product before it adds the bias, and a softmax magnifies that one rounding",
         "F.multi_head_attention_forward", HALVES),
    Rule("poles", "at a negative whole number it is infinite, where eager gives a large number of rounding error",
         "polygamma.*_n_1 special.polygamma.*"),
    Rule("ties", "PyTorch does not say which of several equal elements the index names",
         "sort argsort topk kthvalue median nanmedian mode"),
    Rule("fixed operands", "of several writes to one place any may win, so index tensors keep their sizes",
         "scatter index_put index_copy put F.max_unpool*", (torch.int64,)),
    Rule("fixed operands", "a convolution needs fixed kernel sizes", "F.conv*"),
    Rule("fixed sizes", "at other sizes its offsets point past the data, and eager reads what lies there",
         "_segment_reduce.*"),

    Rule("fallback", "TensorRT has no matrix factorisations",
         "cholesky* geqrf lu lu_solve lu_unpack ormqr svd pinverse triangular_solve logdet norm.nuc matrix_exp "
         "linalg.slogdet linalg.cholesky* linalg.cond linalg.eig* linalg.householder_product linalg.ldl_* "
         "linalg.qr linalg.lu* linalg.solve_* linalg.matrix_rank* linalg.pinv* linalg.svd*"),
    Rule("fallback", "TensorRT has no matrix factorisations", "qr linalg.matrix_sqrth linalg.polar", everywhere=False),
    Rule("fallback", "some orders and powers need singular values or an inverse",
         "linalg.matrix_power linalg.norm* linalg.matrix_norm norm", always=False),
    Rule("fallback", "an engine eliminates only in real matrices with a fixed number of rows, up to 8",
         "linalg.det linalg.inv* linalg.solve linalg.tensor*", always=False),
    Rule("fallback", "TensorRT has no float64", "double cdouble float_power quantile nanquantile"),
    Rule("fallback", "some samples ask for float64",
         "to *.with_dtype zeros_like ones_like full_like new_zeros new_ones new_full", always=False),
    Rule("fallback", "an integer result depends on rounding in float64",
         "linspace.tensor_overload logspace.tensor_overload", EXACT, always=False),
    Rule("fallback", "TensorRT has no convolution of integers", "F.conv*", EXACT),
    Rule("fallback", "on an input, it reads memory whose layout the caller decides", "as_strided*"),
    Rule("fallback", "TensorRT has no such type or layout", "hash_tensor to_sparse"),
    Rule("fallback", "the size of the result depends on the data",
         "nonzero argwhere masked_select unique unique_consecutive bincount"),
    Rule("fallback", "for some arguments, the size of the result depends on the data",
         "combinations tensor_split repeat_interleave F.one_hot __getitem__ where", always=False),
    Rule("fallback", "TensorRT is too slow to build more than 8 differences in a row", "diff", always=False),
    Rule("fallback", "the result is a Python number", "item"),
    Rule("fallback", "the number of steps depends on the data",
         "igamma igammac gcd lcm special.zeta special.*_polynomial_*"),
    Rule("fallback", "it works on the bits of a float, which TensorRT cannot read", "nextafter"),
    Rule("fallback", "it has no converter",
         "special.airy_ai histogram histogramdd _segment_reduce.* F.fractional_max_pool*"),
    Rule("fallback", "only training needs it, though newer releases of PyTorch decompose it",
         "max_pool2d_with_indices_backward", always=False),
    Rule("fallback", "it gives results that only training needs",
         "*._scaled_dot_product_flash_attention_for_cpu", everywhere=False),
    Rule("fallback", "for some arguments, it calls an op that has no converter",
         "F.linear_cross_entropy.chunked*", always=False, everywhere=False),
    Rule("fallback", "PyTorch's kernels disagree on how to round the bins of a half type", "histc", HALVES),
    Rule("fallback", "with dynamic sizes, PyTorch's decomposition holds only at some of them",
         "_chunk_cat _batch_norm_with_update cumulative_trapezoid", only_dynamic=True, always=False),
]
# fmt: on


def rules(name, kind, dtype=None, dynamic=False):
    return [
        rule
        for rule in TABLE
        if rule.kind == kind
        and (dtype is None or dtype in rule.dtypes)
        and (dynamic or not rule.only_dynamic)
        and any(fnmatch.fnmatchcase(name, pattern) for pattern in rule.patterns)
    ]
