"""What follows the last hidden states in a model that embeds or scores texts."""

import math

from pyllm._graph import Tensor, gelu_erf, relu, sigmoid, silu, softmax, tanh
from pyllm.nn.config import Config
from pyllm.nn.layers import Linear
from pyllm.nn.norms import Layer
from pyllm.nn.weights import Weights

_POOLINGS = ["none", "mean", "first", "last", "rank"]  # In the order of GGUF's numbers.
_ACTIVATIONS: dict[str, Layer] = {
    "identity": lambda x: x,
    "tanh": tanh,
    "relu": relu,
    "gelu": gelu_erf,
    "silu": silu,
    "sigmoid": sigmoid,
}
_RELEVANT_LABELS = {"yes", "true", "relevant", "positive"}


class Head:
    """How a model pools a text's rows into one, and the layers for that row. Any model may have any of the parts."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.size = config.width
        """That of an embedding."""
        self.projections: list[Layer] = []
        for name in ("dense_2", "dense_3"):
            if f"{name}.weight" in weights:
                inputs, self.size = self.size, _rows(weights / name)
                self.projections += [Linear(weights / name, inputs, self.size), _activation(config, name)]

        self.classifier = Classifier(config, weights / "cls") if "cls.output.weight" in weights else None
        self.pooling = "rank" if self.classifier else None
        """None if the file does not say. "rank" is for a model that was trained to score, and not to embed."""
        if "pooling_type" in config.keys:
            self.pooling = _POOLINGS[config.count("pooling_type", least=0, most=len(_POOLINGS) - 1)]

    def project(self, pooled: Tensor) -> Tensor:
        """From [rows, width] to [rows, size]."""
        for layer in self.projections:
            pooled = layer(pooled)
        return pooled


class Classifier:
    """A layer with tanh, if the file has one, and then a logit for each label."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.pooler = Linear(weights, config.width, config.width) if weights.expects("weight") else None
        self.label_count = _rows(weights / "output")
        self.output = Linear(weights / "output", config.width, self.label_count)
        labels = config.keys.strings("classifier.output_labels", [])
        self.relevant = 0 if labels and labels[0].lower() in _RELEVANT_LABELS else 1

    def score(self, pooled: Tensor) -> Tensor:
        """[texts, 1]: the logit of a lone label or, of two, the probability of the one that means "relevant"."""
        logits = self.output(tanh(self.pooler(pooled)) if self.pooler else pooled)
        return logits if self.label_count == 1 else softmax(logits)[:, self.relevant : self.relevant + 1]


def _rows(weights: Weights) -> int:
    """GGUF may store a matrix of one row as a vector."""
    return math.prod(weights.shape("weight")[:-1])


def _activation(config: Config, name: str) -> Layer:
    key = f"{name}_activation"
    if (word := config.keys.string(key, "identity")) not in _ACTIVATIONS:
        raise config.keys.invalid(key, f"one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[word]
