"""The emulator itself: its instructions against NumPy, and mistakes that it has to catch."""

import ctypes

import numpy as np
import pytest

from tests.cuda.emulator import installed
from tests.cuda.planted import TO_HOST, CudaError, Runtime, view

RANDOM = np.random.default_rng(0)
LANE = np.arange(32)[:, None]
GROUP, MEMBER = LANE // 4, LANE % 4


@pytest.fixture
def cuda():
    runtime = Runtime(installed("libpyllm_cuda_planted.so"))
    yield runtime
    runtime.reset_fault()
    runtime.close()
    assert runtime.counters().held == {}


def words(count):
    return RANDOM.integers(1 << 32, size=count, dtype=np.uint32)


def of_sums(matrix):
    index = np.arange(4)
    return matrix[GROUP + 8 * (index >= 2), 2 * MEMBER + index % 2]


# The rows and columns of a lane's elements, from "Matrix Fragments for mma.m16n8k*" in NVIDIA's PTX manual.
# Each is a count of elements with a function of their indexes, for A and then for B.
FRAGMENTS = {
    "s8_k32": (
        (16, lambda i: (GROUP + 8 * np.isin(i, [4, 5, 6, 7, 12, 13, 14, 15]), 4 * MEMBER + i % 4 + 16 * (i >= 8))),
        (8, lambda i: (4 * MEMBER + i % 4 + 16 * (i >= 4), GROUP)),
    ),
    "s8_k16": ((8, lambda i: (GROUP + 8 * (i >= 4), 4 * MEMBER + i % 4)), (4, lambda i: (4 * MEMBER + i, GROUP))),
    "f16_k16": (
        (8, lambda i: (GROUP + 8 * np.isin(i, [2, 3, 6, 7]), 2 * MEMBER + i % 2 + 8 * (i >= 4))),
        (4, lambda i: (2 * MEMBER + i % 2 + 8 * (i >= 2), GROUP)),
    ),
    "tf32_k8": ((4, lambda i: (GROUP + 8 * (i % 2), MEMBER + 4 * (i >= 2))), (2, lambda i: (MEMBER + 4 * i, GROUP))),
}


def multiply(cuda, name, a, b, sums):
    operands = np.zeros((32, 10), np.uint32)
    for start, matrix, (count, place) in zip((0, 4), (a, b), FRAGMENTS[name], strict=True):
        own = np.ascontiguousarray(matrix[place(np.arange(count))]).view(np.uint32)
        operands[:, start : start + own.shape[1]] = own
    operands[:, 6:] = of_sums(sums).view(np.uint32)
    return cuda.run(name, operands, 128, 1, threads=32).view(sums.dtype).reshape(32, 4)


@pytest.mark.parametrize(
    ("name", "kind", "depth"),
    [("s8_k32", np.int8, 32), ("s8_k16", np.int8, 16), ("f16_k16", np.float16, 16), ("tf32_k8", np.float32, 8)],
)
def test_tensor_cores_follow_the_manual(cuda, name, kind, depth):
    a, b, sums = (RANDOM.integers(-128, 128, shape) for shape in [(16, depth), (depth, 8), (16, 8)])
    found = multiply(cuda, name, a.astype(kind), b.astype(kind), sums.astype("i4" if kind is np.int8 else "f4"))
    np.testing.assert_array_equal(found, of_sums(a @ b + sums))


def test_tensor_cores_drop_bits_as_real_ones_do(cuda):
    a, b = np.zeros((16, 8), np.float32), np.ones((8, 8), np.float32)
    a[:8, 0], a[8:, 0] = 1 + 2**-11, 0.75 * 2**-23
    sums = np.repeat(np.float32([0, 1]), 64).reshape(16, 8)
    assert (multiply(cuda, "tf32_k8", a, b, sums) == 1).all()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_ldmatrix(cuda, is_transposed):
    rows = words(128)
    matrices = rows.view(np.uint16).reshape(4, 8, 8)
    expected = (matrices.swapaxes(1, 2) if is_transposed else matrices).reshape(4, 32, 2).swapaxes(0, 1)
    found = cuda.run("matrices", rows, 128, is_transposed, threads=32, shared=512)
    np.testing.assert_array_equal(found.view(np.uint16), expected.ravel())


def test_ldmatrix_feeds_mma(cuda):
    a, b = (RANDOM.integers(-9, 9, shape).astype(np.float16) for shape in [(16, 16), (16, 8)])
    found = cuda.run("tile_product", np.concatenate([a.ravel(), b.ravel()]), 128, threads=32, shared=768)
    np.testing.assert_array_equal(found.view(np.float32).reshape(16, 8), a @ b)


@pytest.mark.parametrize("width", [32, 16])
def test_shuffles(cuda, width):
    own, lane = words(32), np.arange(32)
    inner = lane % width
    sources = [lane - inner + own % width, lane ^ 9, lane - 3 * (inner >= 3), lane + 3 * (inner + 3 < width)]
    found = cuda.run("shuffles", own, 6 * 32, width, threads=32).reshape(32, 6)
    np.testing.assert_array_equal(found.T, own[[*sources, lane ^ 1, lane ^ 1]])


def test_votes(cuda):
    own = np.uint32([0] * 32 + [1] * 32 + [0, 5] * 16)
    found = cuda.run("votes", own, 4 * 96, threads=96).reshape(3, 32, 4)
    assert (found == np.uint32([[0, 0, 0, 1], [0xFFFFFFFF, 1, 1, 1], [0xAAAAAAAA, 1, 0, 1]])[:, None]).all()


def test_atomics(cuda):
    own, totals = words(192), cuda.upload([0] * 9)
    cuda.launch("atomics", totals, cuda.upload(own), blocks=3, threads=64)
    found, total = cuda.download(totals, 9).tolist(), int(own.sum(dtype=np.uint64))
    assert found[:6] == [total % 2**32, total >> 32, total % 2**32, own.view(np.int32).max(), own.max(), 1]
    assert (found[7] + found[8]) % 2**32 == total % 2**32


def test_integer_instructions(cuda):
    operands = words(3 * 64).reshape(64, 3)
    found = cuda.run("integers", operands, 7 * 64, threads=64).reshape(64, 7)
    for row, results in zip(operands, found.tolist(), strict=True):
        (a, _, c), shorts, signed = row.tolist(), row[:1].view(np.int16), row.view(np.int8).astype(int)
        products = [signed[:4] @ signed[4:8], shorts @ signed[4:6], shorts @ signed[6:8]]
        picked = int.from_bytes(bytes(row.view(np.uint8)[[c >> shift & 7 for shift in (0, 4, 8, 12)]]), "little")
        bits = [a.bit_count(), 32 - a.bit_length(), (a & -a).bit_length()]
        assert results == [*((int(product) + c) % 2**32 for product in products), picked, *bits]


def test_conversions(cuda):
    values = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, 2.5, 3.5, 1e-7, 70000, -3e9])
    tf32, halves, integers = cuda.run("conversions", values, 24, threads=8).reshape(8, 3).T.copy()
    assert tf32.view(np.float32)[:4].tolist() == [1 + 2**-10, -1 - 2**-10, 1, 2.5]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(halves.view(np.float16)[::2], values.astype(np.float16))
    assert integers.view(np.int32).tolist() == [1, -1, 1, 2, 4, 0, 70000, -(2**31)]

    pairs = np.float16([[1, np.nan, 2, -3], [np.nan, -np.inf, np.nan, 6e-8]])
    found = cuda.run("halves", pairs, 4, threads=2).reshape(2, 2)
    np.testing.assert_array_equal(found[:, 0].view(np.float32), pairs[:, 0])
    np.testing.assert_array_equal(found[:, 1:].copy().view(np.float16), np.fmax(pairs[:, :2], pairs[:, 2:]))


def test_halves_are_multiplied_and_added_with_one_rounding(cuda):
    operands = np.random.default_rng(0).normal(0, 30, (64, 3, 2)).astype(np.float16)
    a, b, c = operands.astype(np.float64).swapaxes(0, 1)
    found = cuda.run("half_products", operands, 64, threads=64).view(np.float16).reshape(64, 2)
    np.testing.assert_array_equal(found, (a * b + c).astype(np.float16))


def test_a_kernel_reads_constant_tables(cuda):
    assert cuda.run("look_up", [7, 2], 2, threads=2).tolist() == [49, 4]


@pytest.mark.parametrize(
    ("name", "shape"),
    [("race_of_warps", {"threads": 64}), ("race_of_lanes", {"threads": 32}), ("race_of_blocks", {"blocks": 2})],
)
def test_a_planted_race_shows_in_one_of_the_orders(cuda, name, shape):
    values = words(64)

    def result(is_faulty, descending):
        with cuda.configured(descending=descending):
            return cuda.run(name, values, *shape.values(), is_faulty, shared=256, **shape).tolist()

    assert result(False, False) == result(False, True) == result(True, False) != result(True, True)


# With the option of the correct twin and of the mistake. The allocations have 64 bytes, and so has shared memory.
MISTAKES = [
    ("read_byte", 63, 64, "IllegalAddress.*a read of 1 bytes at byte 64 of an allocation of 64"),
    ("read_byte", 0, -1, "IllegalAddress.*at byte -1 of"),
    ("write_byte", 63, 64, "IllegalAddress.*a write of 1 bytes at byte 64"),
    ("copy_bytes", 64, 65, "IllegalAddress.*65 bytes"),
    ("clear_bytes", 64, 65, "IllegalAddress.*65 bytes"),
    ("read_shared_byte", 63, 64, "IllegalAddress.*byte 64 of 64 bytes of shared memory"),
    ("write_shared_byte", 0, -1, "IllegalAddress.*byte -1 of 64 bytes of shared memory"),
    ("read_word", 4, 2, "MisalignedAddress.*aligned to 4"),
    ("read_pair", 8, 4, "MisalignedAddress.*aligned to 8"),
    ("write_shared_vector", 16, 8, "MisalignedAddress.*aligned to 16"),
    ("copy_async_from", 16, 8, "MisalignedAddress.*cp.async"),
    ("copy_async_from", 48, 64, "IllegalAddress.*cp.async"),
    ("copy_async_to", 56, 64, "IllegalAddress.*cp.async"),
    ("copy_async_to_global", 0, 1, "InvalidAddressSpace"),
    ("copy_async_from_shared", 0, 1, "InvalidAddressSpace"),
    ("load_matrices_at", 48, 8, "MisalignedAddress.*ldmatrix.*thread 5 "),
    ("load_global_matrices", 0, 1, "InvalidAddressSpace"),
    ("shuffle_without_a_lane", 0, 1, "threads diverge"),
    ("barrier_without_a_warp", 0, 1, "threads diverge"),
    ("two_barriers", 0, 1, "threads diverge"),
    ("partial_mask", 0, 1, "only whole warps"),
    ("local_atomic", 0, 1, "InvalidAddressSpace"),
    ("trap", 0, 1, r"a trap, in thread 33 of block \(1, 0, 0\)"),
    ("recurse", 0, 1, "a stack overflow"),
]


@pytest.mark.parametrize(("name", "right", "wrong", "message"), MISTAKES, ids=[f"{m[0]}-{m[2]}" for m in MISTAKES])
def test_a_planted_mistake_is_caught_and_its_twin_is_not(cuda, name, right, wrong, message):
    shape = {"blocks": 2, "threads": 64, "shared": 64}
    cuda.run(name, words(16), 16, right, **shape)
    with pytest.raises(CudaError, match=message):
        cuda.run(name, words(16), 16, wrong, **shape)
    assert name in cuda.fault()
    with pytest.raises(CudaError):  # As on a GPU, a fault stays.
        cuda.allocate(4)


def test_an_asynchronous_copy_lands_only_when_it_is_waited_for(cuda):
    poison = 0xFFFFFFFF
    for pending, landed in enumerate([[1, 2, 3, 4, 0, 0], [1, 2, 3, 4], []]):
        found = cuda.run("wait_for_groups", [1, 2, 3, 4], 8, pending, shared=32).tolist()
        assert found == landed + [poison] * (8 - len(landed))


def test_new_memory_is_poisoned(cuda):
    assert np.isnan(cuda.download(cuda.allocate(1 << 14), 1 << 12).view(np.float32)).all()
    assert cuda.run("read_shared_byte", [0], 2, blocks=2, shared=16).tolist() == [0xFF, 0xFF]


def test_memory_is_out_of_reach_of_the_host_and_of_other_devices(cuda):
    memory = cuda.upload([1])
    cuda.synchronise()
    ctypes.c_int.from_address(memory).value  # noqa: B018
    assert "host code touched the memory of device 0" in cuda.fault()
    cuda.reset_fault()

    cuda.call("cudaSetDevice", 1)
    other = cuda.allocate(4)
    cuda.call("cudaSetDevice", 0)
    cuda.launch("add", memory, other)
    with pytest.raises(CudaError, match=r"IllegalAddress.*on device 1"):
        cuda.synchronise()


def test_freed_memory_is_out_of_reach(cuda):
    cuda.destroy(stale := cuda.allocate(4))
    cuda.launch("add", cuda.allocate(4), stale)
    with pytest.raises(CudaError, match="a freed allocation"):
        cuda.synchronise()


def test_memory_is_finite(cuda):
    with cuda.configured(memory=5 << 20):
        cuda.allocate(3 << 20)
        with pytest.raises(CudaError, match="MemoryAllocation"):
            cuda.allocate(2 << 20)
        cuda.allocate(1 << 20)


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        ("any_warps", {"threads": 1024}, {"threads": 1025}),
        ("trap", {"threads": 256}, {"threads": 257}),  # It has no launch bounds, so any number of registers.
        ("trap", {"blocks": 1}, {"blocks": 0}),
        ("trap", {"blocks": (1, 65535, 1)}, {"blocks": (1, 65536, 1)}),
        ("trap", {"shared": 48 << 10}, {"shared": (48 << 10) + 1}),
        ("three_warps_at_most", {"threads": 96}, {"threads": 97}),
    ],
    ids=str,
)
def test_the_limits_of_a_launch(cuda, name, allowed, refused):
    cuda.launch(name, 0, 0, **allowed)
    with pytest.raises(CudaError):
        cuda.launch(name, 0, 0, **refused)


def test_the_limit_of_a_kernels_arguments(cuda):
    cuda.call("planted_launch_with_large_argument", cuda.config(), 0)
    with pytest.raises(CudaError, match="4097 bytes of arguments"):
        cuda.call("planted_launch_with_large_argument", cuda.config(), 1)


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_between_streams_gives_a_wrong_result(cuda, waits):
    memory, other = cuda.upload([5]), cuda.new_stream()
    if waits:
        cuda.call("cudaStreamWaitEvent", other, cuda.record(), 0)
    assert (cuda.download(memory, 1, other)[0] == 5) == waits


def test_a_copy_is_done_only_when_it_is_waited_for(cuda):
    staging = cuda.pin(4)
    cuda.copy(staging, cuda.upload([5]), 4, TO_HOST)
    assert view(staging, 1)[0] != 5
    cuda.synchronise()
    assert view(staging, 1)[0] == 5


def test_a_graph_replays_what_was_captured(cuda):
    memory = cuda.upload([0])
    cuda.begin_capture()
    cuda.launch("add", memory, memory, 3)
    graph = cuda.end_capture()
    for _ in range(2):
        cuda.call("cudaGraphLaunch", graph, cuda.stream)
    assert cuda.download(memory, 1)[0] == 6

    cuda.begin_capture()
    with pytest.raises(CudaError, match="cannot allocate"):
        cuda.allocate(4)
    with pytest.raises(CudaError, match="CaptureInvalidated"):
        cuda.end_capture()
