"""What the engine asks of a model file."""

from abc import ABC, abstractmethod
from typing import ClassVar

from pyllm._graph import Tensor
from pyllm.formats import HuggingFaceTable
from pyllm.nn.config import Config
from pyllm.nn.weights import Weights


class Architecture(ABC):
    """A family of models. It is built anew for each context, over weights that all of them share."""

    table: ClassVar[HuggingFaceTable]
    """Its name in GGUF, and how its Hugging Face checkpoints map to that form."""

    @abstractmethod
    def __init__(self, config: Config, weights: Weights) -> None:
        """Ask for every weight that `forward` uses."""

    @abstractmethod
    def forward(self, tokens: Tensor) -> Tensor:
        """From token ids [tokens] to logits [outputs, vocabulary]. It runs once, on symbolic tensors."""
