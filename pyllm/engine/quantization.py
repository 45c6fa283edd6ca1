"""What `quantize=` does to each matrix."""

from pyllm.engine import arguments
from pyllm.errors import ArgumentError
from pyllm.formats import BF16, F16, F32, StoredTensor, TensorType

Q8_0 = TensorType.named("Q8_0")


class Quantization:
    """Chooses the type that each matrix has in memory."""

    def __init__(self, name: str | None) -> None:
        self._type = None if name is None else TensorType.named(arguments.choice("quantize", name, ["q8_0", "q4_0"]))
        self.skipped: list[str] = []
        """The matrices that stay as they are only because their rows are not whole blocks."""

    def matrix_type(self, tensor: StoredTensor) -> TensorType:
        # A router is tiny, and its errors change which experts run.
        if self._type is None or "ffn_gate_inp" in tensor.name:
            return tensor.type
        # The vocabulary's matrices lose the most at 4 bits.
        target = Q8_0 if tensor.name in ("token_embd.weight", "output.weight") else self._type
        if tensor.type not in (F32, F16, BF16, target):
            raise ArgumentError(f"quantize needs an unquantized model, and tensor {tensor.name!r} is {tensor.type}")
        if tensor.shape[-1] % target.block_size:
            self.skipped.append(tensor.name)
            return tensor.type
        return target
