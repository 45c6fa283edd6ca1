"""What `quantize=` does to each matrix."""

from collections.abc import Collection

from pyllm import arguments
from pyllm.errors import ArgumentError
from pyllm.formats import BF16, F16, F32, StoredTensor, TensorType

Q8_0 = TensorType.named("Q8_0")

# These are tiny, and their errors reach far: routers, tables of positions and segments, heads, and low-rank controls.
_SENSITIVE = (
    *("ffn_gate_inp", "ffn_gate_inp_shexp", "position_embd", "token_types", "cls"),
    *("time_mix_w1", "time_mix_w2", "time_mix_decay_w1", "time_mix_decay_w2"),
)


class Quantization:
    """Chooses the type that each matrix has in memory. `checkpoint_names` are those of all the model's tensors."""

    def __init__(self, name: str | None, checkpoint_names: Collection[str]) -> None:
        self._type = None if name is None else TensorType.named(arguments.choice("quantize", name, ["q8_0", "q4_0"]))
        self._kept = set(_SENSITIVE)
        # With norms after its blocks, a model's attention reads the raw residual stream. A few channels of that are
        # huge, and rounding them with their neighbours costs most in the values.
        if "blk.0.attn_output_norm.weight" in checkpoint_names and "blk.0.attn_norm.weight" not in checkpoint_names:
            self._kept.add("attn_v")
        self.skipped: list[str] = []
        """The matrices that stay as they are only because their rows are not whole blocks."""

    def matrix_type(self, tensor: StoredTensor) -> TensorType:
        # A model that is published in MXFP4 has only its experts in it, and the rest in floats.
        if self._type is None or tensor.type.name == "MXFP4" or not self._kept.isdisjoint(tensor.name.split(".")):
            return tensor.type
        # The vocabulary's matrices lose the most at 4 bits.
        target = Q8_0 if tensor.name in ("token_embd.weight", "output.weight") else self._type
        if tensor.type not in (F32, F16, BF16, target):
            raise ArgumentError(f"quantize needs an unquantized model, and tensor {tensor.name!r} is {tensor.type}")
        if tensor.shape[-1] % target.block_size:
            self.skipped.append(tensor.name)
            return tensor.type
        return target
