"""What architectures are made of. A block takes its weights when it is built, and adds ops to a graph when called."""

from pyllm._graph import Tensor, select_outputs
from pyllm.nn.architecture import Architecture
from pyllm.nn.attention import Attention
from pyllm.nn.config import Config
from pyllm.nn.feed_forward import MLP, Experts
from pyllm.nn.layers import Embedding, Linear, RMSNorm
from pyllm.nn.rope import Rope
from pyllm.nn.weights import Weights

__all__ = [
    "MLP",
    "Architecture",
    "Attention",
    "Config",
    "Embedding",
    "Experts",
    "Linear",
    "RMSNorm",
    "Rope",
    "Tensor",
    "Weights",
    "select_outputs",
]
