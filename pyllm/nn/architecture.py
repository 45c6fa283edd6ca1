"""What the engine asks of a model file."""

from abc import ABC, abstractmethod
from typing import ClassVar

from pyllm._graph import WHOLE_SEQUENCE, Tensor
from pyllm.formats import HuggingFaceTable
from pyllm.nn.batch import Batch
from pyllm.nn.config import Config
from pyllm.nn.norms import Layer
from pyllm.nn.weights import Weights


class Architecture(ABC):
    """A family of models. It is built anew for each graph, over weights that all of them share.

    Its methods run once, on symbolic tensors.
    """

    table: ClassVar[HuggingFaceTable]
    """Its name in GGUF, and how its Hugging Face checkpoints map to that form."""

    required: ClassVar[tuple[str, ...]] = ()
    """Shell patterns for tensors that blocks can do without, such as biases, but that this family cannot."""

    has_inexact_path: ClassVar[bool] = False
    """It acts on `Config.inexact`."""

    unmasks: ClassVar[bool] = False
    """It generates by filling in masked tokens, and not by predicting the next one."""

    attention_block: int = WHOLE_SEQUENCE
    """In a model that `unmasks`, a token sees ahead to the end of its block of this many."""

    pooling: str | None = None
    """How its embeddings are pooled if the file does not say. By default that follows from whether it sees ahead."""

    output: Layer | None = None
    """From hidden states to logits. A model that only embeds has none."""

    @abstractmethod
    def __init__(self, config: Config, weights: Weights) -> None:
        """Ask for every weight that the other methods use."""

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """From token ids to [tokens, width]. Embeddings that a caller gives take the place of this result."""

    @abstractmethod
    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """From embeddings to the last hidden states, with a row for each token or only for each output."""

    def logits(self, hidden: Tensor) -> Tensor:
        """From the hidden states of the outputs to [outputs, vocabulary]."""
        assert self.output is not None
        return self.output(hidden)


class EncoderDecoder(Architecture):
    """A prompt goes through `encode`, in a graph of its own. `forward` is the decoder."""

    start_token: int
    """What the decoder reads first."""

    @abstractmethod
    def encode(self, x: Tensor, batch: Batch) -> Tensor:
        """As `forward`, and before it: what this remembers, `forward` can attend to."""
