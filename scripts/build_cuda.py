"""Builds libpyllm_cuda.so, and records how that went in cuda_build.json. csrc/cuda/optional.cmake runs it."""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

_PROJECT = Path(__file__).resolve().parents[1] / "csrc/cuda"
_USUAL_TOOLKIT = "/usr/local/cuda"
_LIBRARY = "libpyllm_cuda.so"
_OLDEST_TOOLKIT = 12
_OLDEST = 80  # The kernels need its tensor-core instructions.
_LOG_LINES = 40
_SWITCHES = {"": "AUTO", "AUTO": "AUTO"}
_SWITCHES |= dict.fromkeys(["ON", "1", "TRUE", "YES"], "ON") | dict.fromkeys(["OFF", "0", "FALSE", "NO"], "OFF")


class BuildError(Exception):
    """Its text is what the failing program printed."""


def parse_switch(text: str) -> str:
    return _SWITCHES.get(text.strip().upper()) or sys.exit(f"PYLLM_CUDA must be AUTO, ON or OFF, not {text!r}")


def parse_architectures(text: str) -> list[str]:
    """To CMake's spelling, in which 90 is machine code and PTX, 90-real the first alone and 90-virtual the second."""
    names = []
    for word in re.findall(r"[^,;\s]+", text.lower()) or [str(_OLDEST)]:
        name = word.removeprefix("sm_").replace(".", "")
        if name != "native":
            match = re.fullmatch(r"(\d+)[af]?(-real|-virtual)?", name)
            if not match:
                sys.exit(f"PYLLM_CUDA_ARCHITECTURES takes native or a list such as 80,90, not {word!r}")
            if int(match[1]) < _OLDEST:
                sys.exit(f"PYLLM_CUDA_ARCHITECTURES has {word}, but the kernels need {_OLDEST} or later")
        names.append(name)
    return names


def native_architectures() -> list[str]:
    """nvcc's own -arch=native falls back to an old architecture if it sees no GPU."""
    try:
        listing = run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    except BuildError as error:
        raise BuildError(f"PYLLM_CUDA_ARCHITECTURES is native, but no GPU was found: {error}") from None
    found = {int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)}
    if max(found, default=0) < _OLDEST:
        raise BuildError(f"the kernels need compute capability 8.0 or later, but nvidia-smi lists: {listing}")
    return [f"{number}-real" for number in sorted(found) if number >= _OLDEST]


def target_flags(architectures: list[str]) -> list[str]:
    flags = []
    for name in architectures:
        number, _, only = name.partition("-")
        kinds = {"real": ["sm"], "virtual": ["compute"], "": ["sm", "compute"]}[only]
        flags += [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]
    return list(dict.fromkeys(flags))


def find_compiler(named: str | None) -> list[str]:
    """nvcc with the user's flags, or nothing. One that is named is never swapped for another."""
    named = named or os.environ.get("CUDACXX", "").strip()
    if named:
        command = [named] if Path(named).exists() else shlex.split(named)
    else:
        homes = [f"{home}/bin" for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
        found = shutil.which("nvcc", path=os.pathsep.join([*homes, *os.get_exec_path(), f"{_USUAL_TOOLKIT}/bin"]))
        if not found:
            return []
        command = [found]
    program = Path(shutil.which(command[0]) or command[0]).absolute()
    # nvcc looks for its parts beside the name that it was called by, so a link to it does not work.
    if program.resolve().name == "nvcc":
        program = program.resolve()
    flags = command[1:] + shlex.split(os.environ.get("CUDAFLAGS", ""))
    if host := os.environ.get("CUDAHOSTCXX"):
        flags.append(f"-ccbin={host}")
    # NVIDIA's Python packages keep the runtime in lib, and their nvcc looks in lib64.
    if (program.parent.parent / "lib/libcudart_static.a").exists():
        flags.append(f"-L{program.parent.parent / 'lib'}")
    return [str(program), *flags]


def run(command: list[str], *, echo: bool = False) -> str:
    lines = []
    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} could not be run: {error.strerror}") from None
    with process:
        for line in process.stdout or ():
            lines.append(line)
            if echo:
                print(line, end="", flush=True)
    if process.returncode:
        raise BuildError("".join(lines[-_LOG_LINES:]).strip() or f"{command[0]} ended with {process.returncode}")
    return "".join(lines).strip()


def compiler_version(compiler: list[str]) -> str:
    text = run([compiler[0], "--version"])
    match = re.search(r"\bV(\d[\d.]*)", text)
    return match[1] if match else text.rpartition("\n")[2]


def build(options: argparse.Namespace, compiler: list[str], version: str, architectures: list[str]) -> None:
    # Objects of one toolkit do not link with another's, and one may replace another at the same path.
    objects = options.folder / ("nvcc-" + re.sub(r"[^\w.]", "_", version))
    settings = {
        "NVCC": ";".join(compiler),
        "TARGETS": ";".join(target_flags(architectures)),
        "CORE": options.core.absolute(),
        "WERROR": options.werror,
    }
    if options.make_program:
        settings["CMAKE_MAKE_PROGRAM"] = options.make_program
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    run([options.cmake, "-S", str(_PROJECT), "-B", str(objects), "-G", options.generator, *definitions])
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(cores)
    run([options.cmake, "--build", str(objects), "--parallel", jobs], echo=True)
    shutil.copy2(objects / _LIBRARY, options.folder)


def attempt(options: argparse.Namespace, switch: str) -> dict[str, str]:
    record = {"status": "off", "compiler": "", "architectures": "", "log": ""}
    if switch == "OFF":
        return record
    try:
        compiler = find_compiler(options.compiler)
        if not compiler:
            return record | {"status": "no compiler"}
        record["architectures"] = ",".join(options.architectures)
        record["compiler"] = compiler_version(compiler)
        if (major := record["compiler"].partition(".")[0]).isdecimal() and int(major) < _OLDEST_TOOLKIT:
            raise BuildError(f"pyllm needs CUDA {_OLDEST_TOOLKIT} or later, and this nvcc is {record['compiler']}")
        names: list[str] = []
        for name in options.architectures:
            names += native_architectures() if name == "native" else [name]
        record["architectures"] = ",".join(names)
        build(options, compiler, record["compiler"], names)
    except (BuildError, OSError, ValueError) as error:
        return record | {"status": "failed", "log": str(error)}
    return record | {"status": "built"}


def warn(log: str) -> None:
    """pip hides the output of a build that succeeds, so this goes to the terminal too, if there is one."""
    rule = "*" * 79
    text = (
        f"\n{rule}\nWARNING: pyllm's CUDA library failed to build, so this install runs on the CPU only.\n\n{log}\n\n"
        f"`pyllm doctor` shows this again. PYLLM_CUDA=ON makes it an error, and\nPYLLM_CUDA=OFF skips CUDA.\n{rule}\n"
    )
    print(text, file=sys.stderr)
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError), Path("/dev/tty").open("w", errors="replace") as terminal:
            terminal.write(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--switch", default="", help="PYLLM_CUDA")
    parser.add_argument("--architectures", default="", help="PYLLM_CUDA_ARCHITECTURES")
    parser.add_argument("--compiler", help="in place of the nvcc that would be found")
    parser.add_argument("--werror", action="store_true")
    parser.add_argument("--core", type=Path, help="libpyllm_core.so; without it, only the settings are checked")
    parser.add_argument("--folder", type=Path, default="build/cuda", help="for the library and the record")
    parser.add_argument("--cmake", default="cmake")
    parser.add_argument("--generator", default="Ninja")
    parser.add_argument("--make-program")
    options = parser.parse_args()

    switch = parse_switch(options.switch)
    options.architectures = [] if switch == "OFF" else parse_architectures(options.architectures)
    if switch == "ON" and not find_compiler(options.compiler):
        sys.exit(f"PYLLM_CUDA is ON, but there is no nvcc in CUDACXX, CUDA_HOME, PATH or {_USUAL_TOOLKIT}")
    if not options.core:
        return

    options.folder.mkdir(parents=True, exist_ok=True)
    (options.folder / _LIBRARY).unlink(missing_ok=True)
    record = attempt(options, switch)
    (options.folder / "cuda_build.json").write_text(json.dumps(record, indent=2) + "\n")
    if record["status"] != "failed":
        print(f"pyllm's CUDA library: {record['status']}")
    elif switch == "ON":
        sys.exit(f"PYLLM_CUDA is ON, but the CUDA library failed to build:\n{record['log']}")
    else:
        warn(record["log"])


if __name__ == "__main__":
    main()
