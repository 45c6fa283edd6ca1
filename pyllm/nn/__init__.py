"""What architectures are made of. A block takes its weights when it is built, and adds ops to a graph when called."""

from pyllm import _graph as ops
from pyllm._graph import TOKENS, WHOLE_SEQUENCE, Tensor
from pyllm.nn.architecture import Architecture, EncoderDecoder
from pyllm.nn.attention import QKV_BIASES, Attention, attend, remember
from pyllm.nn.batch import Batch
from pyllm.nn.config import Config
from pyllm.nn.convolution import DepthwiseConvolution
from pyllm.nn.decoder import AnyBlock, Block, Decoder, Residual, end_block
from pyllm.nn.experts import Experts, Router
from pyllm.nn.feed_forward import MLP, relu_squared
from pyllm.nn.layers import Embedding, ExpertLinear, Linear, Projections
from pyllm.nn.norms import Layer, LayerNorm, RMSNorm, softcap
from pyllm.nn.rope import Rope
from pyllm.nn.weights import Weights, recomputed, transposed_stack

__all__ = [
    "MLP",
    "QKV_BIASES",
    "TOKENS",
    "WHOLE_SEQUENCE",
    "AnyBlock",
    "Architecture",
    "Attention",
    "Batch",
    "Block",
    "Config",
    "Decoder",
    "DepthwiseConvolution",
    "Embedding",
    "EncoderDecoder",
    "ExpertLinear",
    "Experts",
    "Layer",
    "LayerNorm",
    "Linear",
    "Projections",
    "RMSNorm",
    "Residual",
    "Rope",
    "Router",
    "Tensor",
    "Weights",
    "attend",
    "end_block",
    "ops",
    "recomputed",
    "relu_squared",
    "remember",
    "softcap",
    "transposed_stack",
]
