"""What Triton makes of the kernels for real GPUs, which needs none."""

import re
import subprocess

import pytest

from shoal import _core
from support.fake_gpu import ROOT, headers
from support.ranks import run_ranks

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_89": ("cuda", 89, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_120": ("cuda", 120, 32),
    "gfx942": ("hip", "gfx942", 64),
}
# Between them, these use every conversion and every reduction.
SAMPLES = [(8, "bfloat16", "sum"), (2, "float8_e4m3fn", "avg"), (3, "float16", "max"), (2, "int64", "bxor")]
REDUCIBLE = [name for name in _core.DTYPES[: _core.DTYPES.index("float8_e5m2") + 1] if "complex" not in name]


def compile_for(target, *variants):
    """In a child, since a process can either compile the kernels or interpret them."""

    def body(_):
        from triton.backends.compiler import GPUTarget

        from shoal.device import _compile

        described = [getattr(_compile, f"{kind}_variant")(*rest) for kind, *rest in variants]
        kernels = [_compile.for_target(each, GPUTarget(*TARGETS[target])) for each in described]
        for kernel in kernels:
            assert kernel.kernel.startswith(b"\x7fELF")
            # The core provides no scratch memory, and does not raise the limit of shared memory.
            assert getattr(kernel.metadata, "global_scratch_size", 0) == 0
            assert kernel.metadata.shared <= 48 * 1024
        return [kernel.asm["amdgcn" if target == "gfx942" else "ptx"] for kernel in kernels]

    return run_ranks(body, 1, timeout=1500)[0]


def check_ptx(ptx, members):
    assert re.search(r"atom\.global\.sys\.release\.exch\.b32", ptx)
    assert re.search(r"ld\.global\.sys\.acquire\.b32", ptx)
    # Without PCIe atomics, polling with a read-modify-write could undo a peer's store.
    assert not re.search(r"atom\S*\.add", ptx)
    assert re.search(r"ld\.global\.cg\.v(4\.b32|2\.b64)", ptx)
    assert re.search(r"st\.global\.v(4\.b32|2\.b64)", ptx)
    assert not re.search(r"ld\.global\S*\.nc|\.ftz|\bfma\.|div\.(full|approx)", ptx)
    # Only the bytes before and after an aligned range move in smaller units.
    assert set(re.findall(r"ld\.global\.cg\.(\S+)", ptx)) <= {"v4.b32", "v2.b64", "b8"}
    assert re.search(r"\.reqntid 512", ptx)
    # native/direct/mailboxes.h passes these, and then zeros for up to four of Triton's own.
    parameters = re.findall(r"\.param \.(\w+)", ptx[ptx.index(".entry") : ptx.index(".reqntid")])
    assert set(parameters) == {"u64"}
    assert 0 <= len(parameters) - (5 * members + 14) <= 4


@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_compile_with_release_acquire_and_wide_accesses(target):
    variants = [(2, None, None), *(SAMPLES if target in ("sm_80", "gfx942") else SAMPLES[:1])]
    blocks, *exchanges = compile_for(target, ["copy_blocks"], *(("exchange", *each) for each in variants))
    if target != "gfx942":
        assert "ld.global.cg.v4.b32" in blocks
        for ptx, (members, *_) in zip(exchanges, variants, strict=True):
            check_ptx(ptx, members)
        return
    assert "_load_dwordx4" in blocks
    for assembly in exchanges:
        for instruction in ("buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1", "_load_dwordx4", "_store_dwordx4"):
            assert instruction in assembly


def expert_variants(slots, dtype, index, is_aligned):
    return [
        ("send_routing", index, slots, True),
        ("count_tokens", slots),
        ("send_rows", slots, "", "given", False),
        ("send_rows", slots, dtype, "exponents" if is_aligned else "exact", is_aligned),
        ("return_rows", slots, dtype, "float32", False, is_aligned),
        ("return_rows", slots, dtype, dtype, True, is_aligned),
        ("sum_rows", index, slots, dtype, "float32", False, is_aligned),
        ("sum_rows", index, slots, dtype, dtype, True, is_aligned),
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_the_expert_kernels_compile_with_release_acquire_and_wide_accesses(target):
    names = "post_all", "wait_for_all", "sum_counts", "place_tokens", "receive_rows", "clear_padding"
    variants = [*zip(names), *expert_variants(8, "bfloat16", "int64", True)]
    compiled = compile_for(target, *(("expert", *each) for each in variants))
    is_amd = target == "gfx942"
    assert ("buffer_wbl2 sc0 sc1" if is_amd else "atom.global.sys.release.exch.b32") in compiled[0]
    assert ("buffer_inv sc0 sc1" if is_amd else "ld.global.sys.acquire.b32") in compiled[1]
    for (name, *_), assembly in zip(variants, compiled, strict=True):
        if name.endswith("_rows"):
            assert ("_load_dwordx4" if is_amd else "ld.global.cg.v4.b32") in assembly
            assert re.search("_store_dwordx[24]" if is_amd else r"st\.global\.v[24]\.b32", assembly)
        assert is_amd or not re.search(
            r"atom\S*\.add|ld\.global\S*\.nc|\.ftz|\bfma\.|div\.(full|approx)", assembly
        )


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("target", TARGETS)
def test_every_kind_of_expert_variant_compiles(target):
    kinds = [
        (16, "float16", "int32", False),
        (512, "float32", "int64", True),
        (64, "bfloat16", "int32", False),
    ]
    compile_for(target, *(("expert", *each) for kind in kinds for each in expert_variants(*kind)))


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("target", TARGETS)
def test_every_variant_compiles(target):
    floats = ("sum", "product", "min", "max", "avg")
    variants = [(2, "bool", reduction) for reduction in ("band", "bor", "bxor")] + [
        (2, dtype, reduction)
        for dtype in REDUCIBLE[1:]
        for reduction in (floats if "float" in dtype else (*floats, "band", "bor", "bxor"))
    ]
    for assembly in compile_for(target, *(("exchange", *each) for each in variants)):
        if target != "gfx942":
            check_ptx(assembly, 2)


@pytest.mark.parametrize("backend", ["nvidia", "amd"])
def test_the_table_of_driver_functions_agrees_with_the_vendors_header(backend):
    platform = ["-D__HIP_PLATFORM_AMD__"] if backend == "amd" else []
    options = ["-std=c++20", "-fsyntax-only", *platform, f"-I{ROOT}/native", f"-I{headers(backend)}"]
    result = subprocess.run(
        ["g++", *options, ROOT / "tests/device/signatures.cpp"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
