import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numba.core.compiler_lock import global_compiler_lock

from orcasaq.formats.dtypes import NotFinite
from orcasaq.formats.encoded import Encoded
from orcasaq.formats.quant import BITS, GROUP_SIZES, Affine, Packed, Quant
from orcasaq.rounding.kernels import matrices as kernels
from orcasaq.rounding.kernels.compiling import kernel
from orcasaq.rounding.methods import Quantize, Rounding
from orcasaq.stopping import Stopped, stopping_when

WIDTHS = [Quant(bits, size) for bits in BITS for size in GROUP_SIZES]
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def quantize(matrix, quants, importance=None):
    rounding = Rounding.NEAREST if importance is None else Rounding.SEARCH
    dtype = "F16" if matrix.dtype == "F16" else "BF16"
    actions = [Quantize(quant, rounding, dtype) for quant in quants]
    return kernels.quantize(matrix, actions, importance)


def awkward_matrix(dtype):
    values = torch.randn(37, 384, generator=torch.Generator().manual_seed(0)) * torch.logspace(-8, 2, 37)[:, None]
    values[20], values[21], values[22], values[23] = 0.0, -0.0, 0.37, -5.0
    values[24], values[25] = values[24].abs(), -values[25].abs() - 1
    values[26, ::50] = 300
    values[27] = torch.tensor([-1.0, 1.0]).repeat(192)
    return values.to(dtype)


def encoded(values):
    name = {torch.bfloat16: "BF16", torch.float16: "F16"}[values.dtype]
    return Encoded.unscaled(values.view(torch.uint16).numpy(), name)


@pytest.mark.parametrize(("dtype", "mlx_dtype"), [(torch.bfloat16, mx.bfloat16), (torch.float16, mx.float16)])
def test_nearest_is_bit_identical_to_mlx_at_every_width(dtype, mlx_dtype):
    values = awkward_matrix(dtype)
    for width, ours in zip(WIDTHS, quantize(encoded(values), WIDTHS)):
        weight, *grid = mx.quantize(
            mx.array(values.float().numpy()).astype(mlx_dtype), width.group_size, width.bits, stream=mx.cpu
        )
        assert np.array_equal(ours.weight, weight), width
        for found, wanted in zip(ours[1:], grid):
            assert found.tobytes() == np.array(wanted.astype(mx.float32)).tobytes(), width


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("F8_E4M3", torch.float8_e4m3fn),
        ("F8_E5M2", torch.float8_e5m2),
        ("F16", torch.float16),
        ("BF16", torch.bfloat16),
    ],
)
def test_every_finite_code_decodes_as_in_torch_and_the_rest_are_refused(name, dtype):
    codes = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    values = torch.from_numpy(codes).view(dtype).float().numpy()
    finite = np.isfinite(values)
    assert (
        kernels.decode(Encoded.unscaled(codes[finite][None], name), "F16" if name == "F16" else "BF16").tobytes()
        == values[finite].tobytes()
    )
    for code in codes[~finite][:: max(1, (~finite).sum() // 8)]:
        with pytest.raises(NotFinite):
            quantize(Encoded.unscaled(np.full((1, 32), code), name), [Quant(4, 32)])


@seeded
@given(st.integers(1, 70), st.integers(1, 300), st.integers(1, 140), st.booleans(), st.integers(0, 99))
def test_decode_matches_torch_for_any_shape_block_and_order(rows, columns, block, transposed, seed):
    random = np.random.default_rng(seed)
    codes = (random.integers(0, 127, (rows, columns)) + 128 * random.integers(0, 2, (rows, columns))).astype(np.uint8)
    scales, blocks = (
        random.uniform(1e-4, 2, (-(-columns // block), rows)).astype(np.float32),
        np.arange(columns) // block,
    )
    expected = (
        torch.from_numpy(codes).view(torch.float8_e4m3fn).float() * torch.from_numpy(scales[blocks].T)
    ).bfloat16()
    found = kernels.decode(
        Encoded(np.asfortranarray(codes) if transposed else codes, "F8_E4M3", scales, blocks), "BF16"
    )
    assert np.array_equal(found, expected.float().numpy())


@seeded
@given(st.integers(1, 40), st.integers(1, 9), st.sampled_from(WIDTHS), st.integers(0, 99))
def test_any_codes_are_unpacked_as_mlx_unpacks_them(rows, groups, width, seed):
    words = np.random.default_rng(seed).integers(0, 1 << 32, (rows, width.words(groups * width.group_size)), np.uint32)
    packed = Packed(words, np.full((rows, groups), 2, np.float32), np.ones((rows, groups), np.float32))
    expected = mx.dequantize(*map(mx.array, packed), width.group_size, width.bits)
    assert np.array_equal(kernels.dequantize(packed, width), expected)


@seeded
@given(st.integers(1, 40), st.integers(1, 9), st.sampled_from(WIDTHS), st.booleans())
def test_the_distance_to_a_packed_matrix_is_that_to_mlxs_decoding_of_it(rows, groups, width, transposed):
    values = np.random.default_rng(rows).normal(size=(rows, groups * width.group_size)).astype(np.float32)
    packed = mx.quantize(mx.array(values), width.group_size, width.bits)
    decoded = np.array(mx.dequantize(*packed, width.group_size, width.bits))
    matrix = Encoded.unscaled(np.asfortranarray(values) if transposed else values)
    found = kernels.compare(matrix, "F32", Affine(Packed(*map(np.array, packed)), width))
    assert found == pytest.approx((np.linalg.norm(decoded - values), np.linalg.norm(values)), rel=1e-3)


def restored(values, width, importance=None):
    return kernels.dequantize(quantize(encoded(values), [width], importance)[0], width)


def test_search_has_less_weighted_error_than_nearest():
    values = awkward_matrix(torch.bfloat16)
    importance = np.random.default_rng(0).lognormal(0, 1.5, 384).astype(np.float32)
    for width in WIDTHS:
        nearest, search = (
            ((restored(values, width, weighting) - values.double().numpy()) ** 2 * importance).sum(1)
            for weighting in (None, importance)
        )
        assert (search <= nearest * 1.001)[1:].all(), width  # Row 0 is finer than any step.
        assert np.median(search[8:20] / nearest[8:20]) < 0.9, width


@pytest.mark.parametrize("bits", [2, 3])
def test_a_narrow_search_doesnt_shrink_the_weights(bits):
    values = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact = values.float().numpy()
    gain = (restored(values, Quant(bits, 64), np.ones(1024)) * exact).sum() / (exact * exact).sum()
    assert gain == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_search_keeps_a_column_of_tiny_weights_as_well_as_nearest_does(bits):
    """Such a column takes a massive activation, in SmolLM's layer 11 for one."""
    values = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    values[:, 70] *= 0.05
    values[3, 70] = 30
    values = values.bfloat16()
    nearest, search = (
        np.median(abs(restored(values, Quant(bits, 64), weighting) - values.float().numpy())[:, 70])
        for weighting in (None, np.ones(128))
    )
    assert search < nearest


def test_values_that_overflow_once_scaled_are_refused():
    matrix = Encoded(
        np.full((1, 32), 0x7E, np.uint8), "F8_E4M3", np.full((1, 1), 1e38, np.float32), np.zeros(32, np.int64)
    )
    with pytest.raises(NotFinite):
        quantize(matrix, [Quant(4, 32)])


def test_a_stop_doesnt_wait_for_the_compiler():
    def fill(values):
        values[0] = 7

    compiled = kernel(fill)
    values = np.zeros(1)
    with global_compiler_lock, stopping_when(lambda: True), pytest.raises(Stopped):
        compiled(values)
    compiled(values)
    assert values[0] == 7
