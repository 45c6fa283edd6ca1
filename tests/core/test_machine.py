"""What the core finds out about the machine, on this one and on made-up ones."""

import os
import platform
from pathlib import Path

import pytest

from pyllm import _graph as ops
from tests.core.harness import INSTRUCTION_SETS

PROCESSORS = sorted(os.sched_getaffinity(0))
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_every_instruction_set_is_under_test():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert "portable" in INSTRUCTION_SETS
    if platform.machine() == "x86_64" and "avx2" in flags:
        assert "avx2" in INSTRUCTION_SETS
        assert {"avx512", "avx512_emulated"} & set(INSTRUCTION_SETS), "build with PYLLM_SIMDE to test AVX-512 here"
        assert {"avx_vnni", "avx_vnni_emulated"} & set(INSTRUCTION_SETS)
        best = "avx512" if {"avx512_vnni", "avx512vl"} <= flags else "avx_vnni" if "avx_vnni" in flags else "avx2"
        assert ops.Backend(threads=1).name == best


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the files of a machine that has no others."""
    monkeypatch.setenv("PYLLM_TEST_SYSTEM_ROOT", str(tmp_path))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_without_limits_the_whole_machine_is_used(machine):
    assert (ops.default_threads(), ops.Backend().threads, ops.memory_bytes()) == (*[len(PROCESSORS)] * 2, MEMORY)


def test_threads_respect_the_affinity_mask(machine):
    os.sched_setaffinity(0, PROCESSORS[-1:])
    try:
        assert ops.default_threads() == ops.Backend().threads == 1
    finally:
        os.sched_setaffinity(0, PROCESSORS)


@pytest.mark.parametrize("separator", [",", "-"])
def test_siblings_count_as_one_core(machine, separator):
    for index, processor in enumerate(PROCESSORS):
        siblings = separator.join(map(str, PROCESSORS[index // 2 * 2 :][:2]))
        machine({f"sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list": siblings})
    assert ops.default_threads() == (len(PROCESSORS) + 1) // 2


def control_groups(version, controller, files):
    lines = "0::/outer/inner" if version == 2 else f"9:pids:/other\n4:{controller}:/outer/inner\n1:name=systemd:/"
    mount = "sys/fs/cgroup" if version == 2 else f"sys/fs/cgroup/{controller}"
    return {"proc/self/cgroup": lines} | {f"{mount}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("version", "files", "limit"),
    [
        (2, {"outer/inner/cpu.max": "100000 100000"}, 1),
        (2, {"outer/inner/cpu.max": "1000 100000"}, 1),
        (2, {"outer/inner/cpu.max": "190000 100000"}, 1),
        (2, {"outer/inner/cpu.max": "100000 50000"}, 2),
        (2, {"outer/inner/cpu.max": "max 100000"}, None),
        (2, {"outer/inner/cpu.max": "800000 100000", "outer/cpu.max": "100000 100000"}, 1),
        (2, {"cpu.max": "100000 100000"}, 1),  # a container sees its own group at the root
        (2, {"outer/other/cpu.max": "100000 100000"}, None),
        (1, {"outer/inner/cpu.cfs_quota_us": 50000, "outer/inner/cpu.cfs_period_us": 50000}, 1),
        (1, {"outer/inner/cpu.cfs_quota_us": 100000, "outer/inner/cpu.cfs_period_us": 50000}, 2),
        (1, {"outer/inner/cpu.cfs_quota_us": -1, "outer/inner/cpu.cfs_period_us": 100000}, None),
        (1, {"cpu.cfs_quota_us": 100000, "cpu.cfs_period_us": 100000}, 1),
    ],
)
def test_threads_respect_quotas(machine, version, files, limit):
    machine(control_groups(version, "cpu,cpuacct", files))
    assert ops.default_threads() == min(limit or len(PROCESSORS), len(PROCESSORS))


@pytest.mark.parametrize(
    ("version", "files", "expected"),
    [
        (2, {"outer/inner/memory.max": 123456789}, 123456789),
        (2, {"outer/inner/memory.max": "max"}, MEMORY),
        (2, {"outer/inner/memory.max": 2**27, "outer/memory.max": 2**26, "memory.max": "max"}, 2**26),
        (1, {"outer/inner/memory.limit_in_bytes": 2**26}, 2**26),
        (1, {"memory.limit_in_bytes": 2**63 - 4096}, MEMORY),
    ],
)
def test_memory_respects_limits(machine, version, files, expected):
    machine(control_groups(version, "memory", files))
    assert ops.memory_bytes() == expected
