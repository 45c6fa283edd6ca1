"""What follows the last hidden states in a model that embeds or scores texts."""

from pyllm.nn.config import Config
from pyllm.nn.weights import Weights


class Head:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config = config
