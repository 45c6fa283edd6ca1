"""The optional CUDA build, in a tiny project that uses pyllm's build files with a fake nvcc, and its check."""

import json
import os
import pty
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

_PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(stand_in LANGUAGES NONE)
add_library(pyllm_core SHARED IMPORTED)
set_target_properties(pyllm_core PROPERTIES IMPORTED_LOCATION ${PROJECT_SOURCE_DIR}/libpyllm_core.so)
include(csrc/cuda/optional.cmake)
"""

# It fails when an argument matches FAIL_ON, with output that is hard to put in JSON.
_NVCC = r"""#!/bin/sh
echo "$*" >>"$CALLS"
case "$*" in ${FAIL_ON:-never}) seq 100; printf 'error: "a\\b";\t\033[1m\377 is undefined\n'; exit 1;; esac
[ "$1" = --version ] && echo "Cuda compilation tools, release 12.9, VVERSION" && exit
while [ $# -gt 0 ]; do
  case $1 in -o) output=$2;; -MF) dependencies=$2;; -c) source=$2;; esac
  shift
done
echo compiled >"$output"
[ -z "$dependencies" ] || echo "$output: $(echo "$source" | sed 's/ /\\ /g')" >"$dependencies"
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


class Project:
    """Its PATH has no nvcc but `self.nvcc`, and its /usr/local/cuda is `self.toolkit`."""

    def __init__(self, folder):
        self.folder, self.source, self.toolkit = folder, folder / "a clone", folder / "toolkit"
        self.library = folder / "prefix/pyllm/libpyllm_cuda.so"
        for name in ("csrc/cuda/CMakeLists.txt", "csrc/cuda/optional.cmake", "scripts/build_cuda.py"):
            write_program(self.source / name, (ROOT / name).read_text().replace("/usr/local/cuda", str(self.toolkit)))
        for name in ("csrc/cuda/host.cpp", "csrc/cuda/kernels/add.cu", "libpyllm_core.so"):
            write_program(self.source / name, "")
        (self.source / "CMakeLists.txt").write_text(_PROJECT)
        self.nvcc = self.add_nvcc(folder / "bin", "12.9.86")
        for tool in ("sed", "seq", "uname"):
            (folder / "bin" / tool).symlink_to(shutil.which(tool))

    def add_nvcc(self, folder, version):
        return write_program(folder / "nvcc", _NVCC.replace("VERSION", version))

    def install(self, *defines, terminal=None, **variables):
        """Configures, builds and installs. The result has the output of all three."""
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        cmake, ninja = (shutil.which(name, path=path) or pytest.skip(f"no {name}") for name in ("cmake", "ninja"))
        (self.folder / "calls").write_text("")
        defines = [
            f"-D{each}" for each in (f"Python_EXECUTABLE={sys.executable}", f"CMAKE_MAKE_PROGRAM={ninja}", *defines)
        ]
        # A session's leader takes the first terminal that it opens as its own.
        script = ': <>"$TERMINAL" && "$0" "$@" && "$0" --build build && "$0" --install build --prefix prefix'
        variables |= {"PATH": self.folder / "bin", "CALLS": self.folder / "calls", "TERMINAL": terminal or os.devnull}
        return subprocess.run(
            ["/bin/sh", "-c", script, cmake, "-S", self.source, "-B", "build", "-G", "Ninja", *defines],
            cwd=self.folder,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )

    def record(self, *defines, **variables):
        result = self.install(*defines, **variables)
        assert result.returncode == 0, result.stdout
        record = json.loads(self.library.with_name("cuda_build.json").read_text())
        assert self.library.exists() == (record["status"] == "built")
        assert ("WARNING: pyllm's CUDA library failed" in result.stdout) == (record["status"] == "failed")
        return record

    def refusal(self, *defines, **variables):
        result = self.install(*defines, **variables)
        assert result.returncode != 0
        assert not self.library.parent.exists()
        return " ".join(result.stdout.split())

    def arguments(self, source="add.cu"):
        """Those that the latest build compiled `source` with."""
        calls = (self.folder / "calls").read_text().splitlines()
        return [word for call in calls if f"/{source} " in call for word in call.split()]

    def targets(self):
        return [word.partition(",code=")[2] for word in self.arguments() if word.startswith("-gencode")]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_it_is_built_for_sm_80_and_later_if_nvcc_is_found(project):
    assert project.record() == {"status": "built", "compiler": "12.9.86", "architectures": "80", "log": ""}
    assert project.targets() == ["sm_80", "compute_80"]
    assert "-fmad=false" in project.arguments()
    assert project.arguments("host.cpp")
    assert not [word for word in project.arguments() if "fast" in word or "error" in word]


def test_only_what_changed_is_compiled_again(project):
    project.record()
    assert project.record()["status"] == "built"
    assert not project.arguments()
    project.add_nvcc(project.nvcc.parent, "13.0.88")
    assert project.record()["compiler"] == "13.0.88"
    assert project.arguments()
    project.record("PYLLM_WERROR=ON")
    assert {"--Werror=all-warnings", "-Xptxas=--warning-as-error", "-Xcompiler=-Werror"} <= set(project.arguments())


def test_a_define_wins_over_the_environment_which_is_not_remembered(project):
    assert project.record()["status"] == "built"
    assert project.record(PYLLM_CUDA="off")["status"] == "off"
    assert project.record()["status"] == "built"
    assert project.record("PYLLM_CUDA=OFF", PYLLM_CUDA="ON")["status"] == "off"


def test_an_old_toolkit_is_named(project):
    record = project.record(CUDACXX=project.add_nvcc(project.folder / "old", "11.8.89"))
    assert record["status"] == "failed" and "CUDA 12 or later" in record["log"]


def test_nvcc_is_looked_for_from_the_most_to_the_least_explicit_place(project):
    named, home = project.add_nvcc(project.folder / "named", "12.1"), project.folder / "home"
    project.add_nvcc(home / "bin", "12.2")
    usual = project.add_nvcc(project.toolkit / "bin", "12.3")
    assert project.record(CUDACXX=f"{named} -lineinfo", CUDA_HOME=home, CUDAHOSTCXX="g++-12")["compiler"] == "12.1"
    assert {"-lineinfo", "-ccbin=g++-12"} <= set(project.arguments())
    assert project.record(CUDA_HOME=home)["compiler"] == "12.2"
    assert project.record()["compiler"] == "12.9.86"
    project.nvcc.unlink()
    assert project.record()["compiler"] == "12.3"
    usual.unlink()
    assert project.record()["status"] == "no compiler"


def test_a_named_compiler_that_is_missing_is_not_swapped_for_another(project):
    record = project.record(CUDACXX="/nowhere/nvcc")
    assert record["status"] == "failed"
    assert "/nowhere/nvcc" in record["log"]


@pytest.mark.parametrize("step", ["--version", "*add.cu*", "*host.cpp*", "*-shared*"])
def test_a_failure_is_recorded_and_leaves_no_stale_library(project, step):
    assert project.record()["status"] == "built"
    record = project.record(FAIL_ON=step, PYLLM_CUDA_ARCHITECTURES="90")
    assert (record["status"], record["architectures"]) == ("failed", "90")
    assert 'error: "a\\b";\t' in record["log"]
    assert len(record["log"].splitlines()) <= 40


def test_a_failure_to_configure_is_survived(project):
    (project.source / "csrc/cuda/CMakeLists.txt").write_text("project(broken NONE)\nmessage(FATAL_ERROR planted)")
    assert "planted" in project.record()["log"]


def test_a_failure_reaches_the_terminal_when_the_output_is_hidden(project):
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    try:
        project.record(FAIL_ON="--version", terminal=os.ttyname(terminal))
        assert b"CUDA library failed to build" in os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)


def test_on_makes_a_failure_an_error(project):
    assert "is undefined" in project.refusal(PYLLM_CUDA="ON", FAIL_ON="*add.cu*")
    project.nvcc.unlink()
    assert "PYLLM_CUDA is ON, but there is no nvcc" in project.refusal("PYLLM_CUDA=ON")


def test_architectures_are_taken_as_people_spell_them(project):
    assert project.record("PYLLM_CUDA_ARCHITECTURES=80-real;90")["architectures"] == "80-real,90"
    assert project.targets() == ["sm_80", "sm_90", "compute_90"]
    project.record("PYLLM_CUDA_ARCHITECTURES=", PYLLM_CUDA_ARCHITECTURES="8.6 sm_90a-real, 120-virtual")
    assert project.targets() == ["sm_86", "compute_86", "sm_90a", "compute_120"]


def test_native_means_the_cards_that_can_run_the_kernels(project):
    assert "no GPU was found" in project.record(PYLLM_CUDA_ARCHITECTURES="native")["log"]
    write_program(project.folder / "bin/nvidia-smi", "#!/bin/sh\nprintf '%s\\n' $CARDS")
    assert "8.0 or later" in project.record(PYLLM_CUDA_ARCHITECTURES="native", CARDS="7.5")["log"]
    record = project.record(PYLLM_CUDA_ARCHITECTURES="native", CARDS="12.0 7.5 8.9 8.9")
    assert record["architectures"] == "89-real,120-real"
    assert project.targets() == ["sm_89", "sm_120"]


@pytest.mark.parametrize(
    ("define", "message"),
    [
        ("PYLLM_CUDA=maybe", "must be AUTO, ON or OFF, not 'maybe'"),
        ("PYLLM_CUDA_ARCHITECTURES=80;75", "has 75, but the kernels need 80 or later"),
        ("PYLLM_CUDA_ARCHITECTURES=hopper", "takes native or a list such as 80,90, not 'hopper'"),
    ],
)
def test_a_bad_setting_is_refused(project, define, message):
    assert message in project.refusal(define)


def report(source, architecture, spilled=0):
    """As Ninja and ptxas print it, for a kernel and a function that it calls."""
    return f"""[2/5] Compiling kernels/{source}
ptxas info    : Compiling entry function '_ZN5pyllm3sumILi64EEEvPf' for 'sm_{architecture}'
ptxas info    : Function properties for _ZN5pyllm3sumILi64EEEvPf
    8 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 32 registers, used 0 barriers, 168 bytes cumulative stack size, 360 bytes cmem[0]
ptxas info    : Function properties for _ZN5pyllm4partILi2EEEff
    {spilled} bytes stack frame, {spilled} bytes spill stores, {spilled} bytes spill loads
"""


def test_the_check_finds_spills_warnings_and_a_report_without_kernels():
    problems_in = runpy.run_path(str(ROOT / "scripts/check-cuda"))["problems_in"]
    clean = report("sample.cu", 80, spilled=24) + report("add.cu", 80) + report("add.cu", 90)
    assert problems_in(clean) == []
    assert problems_in(clean + report("sum.cu", 90, spilled=16)) == ["kernels/sum.cu: part<2> spills 16 bytes on sm_90"]
    assert problems_in(clean + "nvcc warning : planted\n") == ["nvcc warning : planted"]
    assert problems_in(report("add.cu", 80)) == ["ptxas reported no kernels for sm_90"]
    assert len(problems_in("")) == 2
