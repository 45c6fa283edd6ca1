"""`pyllm convert` and `pyllm quantize`."""

import dataclasses
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import pyllm
from pyllm.cli.failures import unwinding
from pyllm.cli.options import AsJson, OverrideKv, Plugins, Source, pairs
from pyllm.cli.terminal import write_facts, write_json, write_table
from pyllm.conversion.plan import Options
from pyllm.errors import ArgumentError
from pyllm.formats.mixes import MIXES, names_a_type

_MIXES = ", ".join(MIXES)


@dataclass(frozen=True)
class Making:
    """What to read, and how to write it."""

    model: Annotated[str, Argument(metavar="MODEL", help="A GGUF file, a Hugging Face folder or org/repo.")]
    size: Annotated[str | None, Option(help="In place of a mix: fit this size, such as 900M or 4.5G.")] = None
    imatrix: Annotated[Path | None, Option(metavar="FILE", help="An importance matrix.")] = None
    tensor_type: Annotated[
        list[str] | None, Option(metavar="PATTERN=TYPE", help="Such as attn_v=q8_0 or 'blk.0.*=q6_k'. Repeatable.")
    ] = None
    output_tensor_type: Annotated[str | None, Option(metavar="TYPE", help="For output.weight.")] = None
    token_embedding_type: Annotated[str | None, Option(metavar="TYPE", help="For token_embd.weight.")] = None
    allow_requantize: Annotated[bool, Option("--allow-requantize", help="Accept a quantized model.")] = False
    allow_no_imatrix: Annotated[bool, Option("--allow-no-imatrix", help="Accept 2 bits without an imatrix.")] = False
    split_size: Annotated[
        str | None, Option("--split-size", "--split-max-size", help="Write parts of at most this size, such as 4G.")
    ] = None
    threads: Annotated[int, Option("--threads", "-t", min=-1, help="0 or -1: one for each usable core.")] = 0
    dry_run: Annotated[bool, Option("--dry-run", help="List each tensor's type, and write nothing.")] = False
    override_kv: OverrideKv = None
    plugin: Plugins = None
    as_json: AsJson = False

    def prepare(self) -> dict[str, Any]:
        """The options of the Python function."""
        source = Source(self.model, None, self.override_kv, self.plugin)
        source.import_plugins()
        named = {"output": self.output_tensor_type, "token_embd": self.token_embedding_type}
        options: Options = {
            "size": self.size,
            "imatrix": self.imatrix,
            "tensor_types": {name: kind for name, kind in named.items() if kind}
            | pairs("--tensor-type", self.tensor_type),
            "allow_requantize": self.allow_requantize,
            "allow_no_imatrix": self.allow_no_imatrix,
            "split_size": self.split_size,
            "threads": max(self.threads, 0) or None,
            "dry_run": self.dry_run,
        }
        return {**options, "overrides": source.overrides}

    def report(self, written: pyllm.Written) -> None:
        paths = list(map(os.fspath, written.paths))
        if self.as_json:
            write_json(dataclasses.asdict(written) | {"paths": paths, "bits_per_weight": written.bits_per_weight})
            return
        if self.dry_run:
            rows = [
                [each.name, each.source_type, each.type, " × ".join(map(str, each.shape)), f"{each.nbytes:,}"]
                for each in written.tensors
            ]
            write_table(rows, ["tensor", "from", "to", "shape", "bytes"], words=3)
        counts = Counter(each.type for each in written.tensors)
        write_facts(
            {
                "would write" if self.dry_run else "wrote": ", ".join(paths),
                "size": f"{written.nbytes:,} bytes, {written.bits_per_weight:.2f} bits for each weight",
                "tensors": ", ".join(f"{count} {kind}" for kind, count in counts.most_common()),
            }
        )


@unwinding()
def convert(
    *,
    making: Making,
    output: Annotated[
        str | None, Argument(metavar="OUTPUT", help="The GGUF file to write. By default it is named after the model.")
    ] = None,
    outfile: Annotated[str | None, Option("--outfile", "-o", metavar="FILE", help="The output, as an option.")] = None,
    mix: Annotated[
        str | None,
        Option("--quantize", "--outtype", "-q", metavar="MIX", help=f"auto keeps the stored types. Or: {_MIXES}."),
    ] = None,
    base: Annotated[
        str | None, Option("--base", "--base-model-id", metavar="MODEL", help="A PEFT adapter's base model.")
    ] = None,
    dense: Annotated[
        bool,
        Option(
            "--dense/--no-dense",
            "--sentence-transformers-dense-modules",
            help="Whether to keep an embedding model's projections after pooling.",
        ),
    ] = True,
) -> None:
    """Write a Hugging Face model, or a PEFT adapter, as a GGUF file."""
    if output is not None and outfile is not None:
        raise ArgumentError(f"name one output, not {output!r} and {outfile!r}")
    if output is not None and names_a_type(output):
        raise ArgumentError(f"a mix is an option: pyllm convert MODEL [OUTPUT] --quantize {output}")
    mix = None if mix is not None and mix.lower() == "auto" else mix
    path = _output_path(making.model, outfile if output is None else output, mix, may_exist=making.dry_run)
    making.report(pyllm.convert(making.model, path, mix, base=base, dense=dense, **making.prepare()))


def _output_path(model: str, given: str | None, mix: str | None, *, may_exist: bool) -> str:
    """In a folder, by default the current one, the file is named after the model and the mix."""
    given = given and os.path.expanduser(given)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if given is not None and not os.path.isdir(given):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return given
    source = Path(os.path.abspath(model))  # noqa: PTH100 (the name of a link is the one that the user knows)
    name = source.parent.name if source.suffix in (".json", ".safetensors") else source.name.partition(":")[0]
    path = Path(given or "", name.removesuffix(".gguf") + (f"-{mix.upper()}" if mix else "") + ".gguf")
    if os.path.lexists(path) and not may_exist:
        raise ArgumentError(f"{os.fspath(path)!r} exists; to replace it, name it as the output")
    return os.fspath(path)


@unwinding()
def quantize(
    *,
    making: Making,
    output: Annotated[str, Argument(metavar="OUTPUT", help="The GGUF file to write.")],
    mix: Annotated[str | None, Argument(metavar="MIX", help=f"One of {_MIXES}.")] = None,
) -> None:
    """Write a model as a quantized GGUF file."""
    if mix is None and names_a_type(output):
        raise ArgumentError(f"name the file to write before the mix: pyllm quantize MODEL OUTPUT.gguf {output}")
    making.report(pyllm.quantize(making.model, output, mix, **making.prepare()))
