"""What `quantize=` does to each matrix."""

from collections.abc import Mapping

from pyllm.errors import ArgumentError
from pyllm.formats import BF16, F16, F32, StoredTensor, TensorType
from pyllm.formats.mixes import Mix, fitting_type, is_sensitive, wanted_types
from pyllm.nn import Weights


def used_as_floats(weights: Weights) -> set[str]:
    """The stored tensors that an architecture reads with other ops than products and lookups."""
    return {name.removesuffix(".transposed") for name, claim in weights.claims.items() if claim.is_floats}


def quantizable(tensors: Mapping[str, StoredTensor], weights: Weights) -> list[StoredTensor]:
    """The matrices that a mix is about, given what an architecture asked of these tensors.

    Those that it passes over, such as blocks for multi-token prediction, are among them: other engines may run them.
    """
    floats = used_as_floats(weights)

    def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
        # A convolution's rows are longer in memory than in its file.
        has_own_rows = name not in weights.claims or weights.claims[name].stored.shape[-1] == shape[-1]
        return (
            name.endswith(".weight") and name not in floats and has_own_rows and len(shape) > 1 and min(shape[-2:]) > 1
        )

    # A model that is published in MXFP4 has only its experts in it, and the rest in floats.
    return [
        tensor
        for name, tensor in tensors.items()
        if is_matrix(name, tensor.shape) and tensor.type.name != "MXFP4" and not is_sensitive(name, tensors)
    ]


class Quantization:
    """Chooses the type that each matrix has in memory: by default, the stored one."""

    def __init__(self, mix: Mix | None = None, matrices: list[StoredTensor] | None = None) -> None:
        self._wanted = wanted_types(mix, matrices or []) if mix else {}
        self.skipped: list[str] = []
        """The matrices that stay as they are only because their rows are not whole blocks."""
        self.enlarged: list[str] = []
        """Those that need 4.5 bits for that reason, where fewer were asked for."""

    def matrix_type(self, tensor: StoredTensor) -> TensorType:
        if (wanted := self._wanted.get(tensor.name) or self._wanted.get(_origin(tensor.name))) is None:
            return tensor.type
        target = fitting_type(wanted, tensor)
        if tensor.type not in (F32, F16, BF16, target):
            raise ArgumentError(f"quantize needs an unquantized model, and tensor {tensor.name!r} is {tensor.type}")
        if tensor.shape[-1] % min(wanted.block_size, 32):
            self.skipped.append(tensor.name)
        elif target != wanted and wanted.bits < 4:
            self.enlarged.append(tensor.name)
        return target


def _origin(name: str) -> str:
    """Early DeepSeek files hold two matrices as one."""
    return name.replace("attn_k_b", "attn_kv_b").replace("attn_v_b", "attn_kv_b")
