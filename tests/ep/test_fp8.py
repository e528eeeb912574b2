import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from shoal import _core, ep
from shoal.ep._fp8 import _quantize_in_torch
from support.experts import same_bits


@pytest.mark.parametrize("power_of_two", [False, True])
def test_fp8_has_a_scale_for_each_128_channels(power_of_two):
    x = torch.randn(5, 300, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[0], x[1, :128] = 0, 7
    payload, scales = ep.quantize(x, power_of_two=power_of_two)
    for block, columns in enumerate(x.float().split(128, 1)):
        exact = columns.abs().amax(1).clamp(min=1e-4) / 448
        assert torch.equal(scales[:, block], 2 ** exact.log2().ceil() if power_of_two else exact)
    assert payload.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(
        ep.dequantize(payload, scales, torch.float32), x.float(), rtol=1 / 16, atol=1e-4
    )


@pytest.fixture(params=["sse2", "avx2", "avx512", "neon"])
def simd_level(request):
    usual = _core.simd_level()
    try:
        _core.choose_simd_level(request.param)
    except ValueError:
        pytest.skip(f"needs {request.param}")
    yield
    _core.choose_simd_level(usual)


@pytest.mark.usefixtures("simd_level")
def test_the_core_quantizes_to_the_bits_of_torchs_operations():
    generator = torch.Generator().manual_seed(0)
    for dtype, widest in ((torch.bfloat16, 120), (torch.float16, 13), (torch.float32, 120)):
        for rows, channels in ((0, 128), (3, 0), (7, 1), (50, 127), (300, 1024), (50, 389)):
            exponents = torch.randint(-widest, widest, (rows, 1), generator=generator)
            exponents = exponents - torch.randint(0, 20, (rows, channels), generator=generator)
            x = torch.randn(rows, channels, generator=generator).ldexp(exponents).to(dtype)
            for rounds in (False, True):
                assert all(map(same_bits, ep.quantize(x, power_of_two=rounds), _quantize_in_torch(x, rounds)))


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_so_and_spares_other_blocks(value, power_of_two):
    x = torch.full((1, 256), 7.0)
    x[0, 5] = value
    (back,) = ep.dequantize(*ep.quantize(x, power_of_two=power_of_two))
    assert back[5].isnan()
    assert back[128:].tolist() == [7] * 128


def test_quantize_can_be_traced_and_takes_any_strides():
    first, x = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    traced = make_fx(lambda rows: ep.quantize(rows))(first)
    assert all(map(same_bits, traced(x), ep.quantize(x)))
    assert all(map(same_bits, ep.quantize(x.T), ep.quantize(x.T.contiguous())))
