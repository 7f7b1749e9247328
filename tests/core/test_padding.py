import pytest
import torch
import torch.nn.functional as F

import stretto
from tests.harness import DTYPES, Fn, check, sample

MODES = ("constant", "reflect", "replicate", "circular")
AMOUNTS = [(2, 1), (0, 3, 1, 2), (1, 2, 2, 0, 1, 1), (-1, 2), (2, -1, -1, -1), (-1, 0, 1, -1, 2, 1)]


def every_mode_and_rank(x):
    # Modes other than constant take one or two axes before the padded ones.
    return [
        F.pad(x[(0,) * (3 - len(amounts) // 2 + unbatched)], amounts, mode)
        for amounts in AMOUNTS
        for mode in MODES
        for unbatched in (False, True)
    ]


@pytest.mark.oldest
def test_every_mode_and_rank():
    check(every_mode_and_rank, sample(2, 2, 4, 5, 6))


def test_every_mode_and_rank_at_dynamic_sizes():
    calls = [sample(2, 2, *size) for size in [(5, 6, 7), (4, 4, 5), (7, 8, 9)]]
    check(every_mode_and_rank, *calls, shapes=["2,2,4..7,4..8,5..9"])


def test_every_dtype():
    def pad(*tensors):
        modes = {x: ("constant", "circular") if x.dtype == torch.bool else MODES for x in tensors}
        return [F.pad(x, (2, -1), mode) for x in tensors for mode in modes[x]]

    check(pad, tuple(sample(2, 3, 5, dtype=dtype) for dtype in DTYPES))


def test_constant_values_are_exact():
    def pad(x, ids, flags):
        return (
            F.pad(x, (1, 1), value=float("-inf")),
            F.pad(x, (1, 0, 0, 2), value=x.shape[1]),
            F.pad(ids, (1, 1), value=2**40),
            torch.constant_pad_nd(ids, (0, 1), 2**53 + 1),
            F.pad(flags, (1, 1), value=True),
            F.pad(x[:, :0], (1, 2), value=3.0),
            F.pad(x, ()),
        )

    check(pad, (sample(2, 3), sample(3, dtype=torch.int64), sample(3, dtype=torch.bool)))


def test_amounts_known_only_at_run_time():
    def pad(x):
        n = x.shape[-1]
        return F.pad(x, (0, -n % 4), value=-2.0), *(F.pad(x, (n - 5, n // 2), mode) for mode in MODES)

    check(pad, *(sample(2, 2, n) for n in (9, 6, 8, 16)), shapes=["2,2,6..16"])


def test_a_run_time_amount_may_change_sign():
    def pad(x):
        return [F.pad(x, (x.shape[-1] - 8, 1), mode) for mode in MODES]

    check(pad, *(sample(1, 2, n) for n in (10, 6, 7, 8, 9, 12)), shapes=["1,2,6..12"])


@pytest.mark.parametrize(
    ("amounts", "mode", "message"),
    [
        ((1, 1) * 4, "constant", "Padding length"),
        ((1, 1) * 3, "reflect", "(?i)padding"),
        ((1, 1), "mirror", "mode mirror"),
    ],
)
def test_bad_padding_is_a_clear_error(amounts, mode, message):
    with pytest.raises(stretto.StrettoError, match=message) as caught:
        stretto.compile(Fn(lambda x: F.pad(x, amounts, mode)), (sample(2, 3, 4),))
    assert "F.pad(x, amounts, mode)" in str(caught.value)
