"""Dependencies point one way, and the core knows no model and never ends the process."""

import ast
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Lowest first. A part may use those of lower levels. Everything in the core may include the public header.
C_LEVELS = [
    {"include"},
    {"base"},
    {"graph", "memory", "quant"},
    {"sample"},
    {"ref", "cpu", "cuda"},
    {"sched"},
    {"bind"},
]
PYTHON_LEVELS = [
    {"errors"},
    {"arguments", "progress", "_graph", "_runtime"},
    {"formats", "locations"},
    {"nn", "text"},
    {"models", "samplers"},
    {"engine"},
    {"conversion"},
    {"__init__"},
    {"compat", "debug"},
    {"server"},
    {"cluster"},
    {"cli"},
    {"__main__"},
]


def level_of(part, levels):
    found = [number for number, parts in enumerate(levels) if part in parts]
    assert found, f"{part} needs a level in this test"
    return found[0]


def test_the_manual_lists_these_layers_in_this_order():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (`.+?) \|", section)
    for top, levels in [("pyllm", PYTHON_LEVELS), ("csrc", C_LEVELS)]:
        listed = [parts for row in rows if (parts := re.findall(rf"`{top}/(\w+)`", row))]
        folders = {path.name for path in (ROOT / top).iterdir() if path.is_dir()} - {"__pycache__", "include"}
        assert {part for parts in listed for part in parts} == folders
        numbers = [level_of(part, levels) for parts in listed for part in parts]
        assert numbers == sorted(numbers, reverse=True)
        assert all(len({level_of(part, levels) for part in parts}) == 1 for parts in listed)


def c_sources():
    """Each file's path, top folder and text."""
    paths = [path for path in (ROOT / "csrc").rglob("*") if path.suffix in {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"}]
    assert paths
    return [(path, path.relative_to(ROOT / "csrc").parts[0], path.read_text()) for path in paths]


def test_c_includes_point_one_way():
    for path, folder, text in c_sources():
        for header in re.findall(r'#\s*include\s*["<](.+?)[">]', text):
            places = [base / header for base in (path.parent, ROOT / "csrc", ROOT / "csrc/include")]
            found = next((place.resolve() for place in places if place.is_file()), None)
            if not found:
                assert folder == "bind" or not re.search("python|pybind|numpy", header, re.I), f"{path}: {header}"
                continue
            used = found.relative_to((ROOT / "csrc").resolve()).parts[0]
            allowed = used == folder or level_of(used, C_LEVELS) < level_of(folder, C_LEVELS)
            allowed |= {used, folder} <= {"graph", "memory", "quant"}
            assert allowed, f"{path} includes {header}"
            assert folder != "bind" or used in {"bind", "include"}, f"{path} goes round pyllm.h to {header}"


def test_only_the_base_calls_the_platform():
    iso = r"(?:float|inttypes|limits|math|std(?:align|arg|atomic|bool|def|int|io|lib)|string)\.h|\w+"
    libraries = r"immintrin\.h|arm_neon\.h|cuda\w*\.h|pybind11/.+"
    for path, folder, text in c_sources():
        headers = re.findall(r"#\s*include\s*<(.+?)>", text)
        assert folder == "base" or all(re.fullmatch(f"{iso}|{libraries}", each) for each in headers), path


def test_the_base_compiles_without_what_only_linux_has():
    """Without these two macros, the C library offers only what POSIX and the BSDs share."""
    sources = [path for path in (ROOT / "csrc/base").glob("*.c") if path.name != "gpu.c"]  # glibc hides its dladdr
    flags = ["-fsyntax-only", "-Wall", "-Werror", "-U__linux__", "-U_GNU_SOURCE", "-Icsrc", "-Icsrc/include"]
    subprocess.run(["cc", *flags, *sources], cwd=ROOT, check=True)


def test_the_runtime_knows_only_the_public_header():
    sources = "".join(path.read_text() for path in (ROOT / "pyllm/_runtime").glob("*.p[xy][dix]"))
    assert set(re.findall(r'extern from "(.+?)"', sources)) == {"pyllm.h"}


def imported_parts(path):
    """The parts of the package that a file imports, at its top or in a function."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            names = [[*base, *(node.module.split(".") if node.module else ()), alias.name] for alias in node.names]
        else:
            continue
        for top, *rest in names:
            if top == "pyllm":
                is_part = rest and rest[0] in {entry.stem for entry in (ROOT / "pyllm").iterdir()}
                yield rest[0] if is_part else "__init__"


def test_python_imports_point_one_way():
    for path in (ROOT / "pyllm").rglob("*.py"):
        part = path.relative_to(ROOT / "pyllm").parts[0].removesuffix(".py")
        level = level_of(part, PYTHON_LEVELS)
        for used in set(imported_parts(path)) - {part}:
            assert level_of(used, PYTHON_LEVELS) < level, f"{path} imports {used}"


def test_the_core_names_no_model():
    models = {path.stem for path in (ROOT / "pyllm/models").glob("[!_]*.py")}
    models |= {"llama", "mistral", "mixtral", "qwen", "gemma", "deepseek", "gpt", "bert", "neox", "falcon", "smollm"}
    for path, _, text in c_sources():
        assert not re.findall(rf"(?<![a-z])(?:{'|'.join(models)})(?![a-z])", text.lower()), path


def test_the_core_never_ends_the_process():
    calls = r"\b(?:abort|exit|_exit|_Exit|quick_exit|assert|terminate|__builtin_trap)\s*\(|<c?assert\b"
    for path, _, text in c_sources():
        assert not re.findall(calls, text), path
