"""A checkpoint joined to its architecture."""

from dataclasses import dataclass

from pyllm import models, nn
from pyllm._graph import CPU, OUTPUTS, TOKENS, Graph, Tensor, sample, select_outputs
from pyllm.engine.blame import blaming
from pyllm.engine.layout import Layout, Stack
from pyllm.engine.options import ContextSettings
from pyllm.engine.quantization import Quantization, quantizable
from pyllm.errors import ArgumentError, ModelFileError
from pyllm.formats import Checkpoint
from pyllm.formats.mixes import named_mix
from pyllm.nn.adapters import Adapters, Factors
from pyllm.nn.head import Head


@dataclass(frozen=True)
class Entry:
    """Which of a network's graphs. Those with the same settings can all share one cache."""

    logits: bool = True
    """Otherwise the output is the last hidden states: those of the encoder, if there is one."""
    embeddings: bool = False
    """Some tokens bring their own, as the inputs "embeddings" and "has_embedding"."""
    adapters: frozenset[Factors] = frozenset()
    """Those that its tokens can use. Each has an input of scales, in which 0 leaves a token as it would be without."""
    inexact: bool = False
    """For long prompts, by a path that rounds differently."""


@dataclass(frozen=True)
class Trace:
    """A graph, and its result for the tokens whose outputs are wanted."""

    batch: nn.Batch
    output: Tensor
    encoder: "Trace | None" = None
    """What a sequence's source goes through."""
    sampled: Tensor | None = None
    """A token for each row of logits. Only a plan that samples has this tail."""

    @property
    def graphs(self) -> list[Graph]:
        return [*(self.encoder.graphs if self.encoder else []), self.batch.graph]


class Network:
    """Checks a checkpoint against its architecture and builds graphs of it. Its weights start without their data."""

    def __init__(self, checkpoint: Checkpoint, quantize: str | None = None, *, exact: bool = True) -> None:
        if not checkpoint.tensors:
            raise ModelFileError(f"{checkpoint.path} has no weights; Tokenizer.load() reads a vocabulary alone")
        self.checkpoint = checkpoint
        self._family = models.by_architecture(checkpoint.architecture)
        self._keys = checkpoint.metadata.scoped(f"{checkpoint.architecture}.")
        self.quantization = Quantization()
        if quantize is not None:
            mix = named_mix("quantize", quantize)
            uses = Network(checkpoint).weights  # A mix depends on how the architecture uses each tensor.
            self.quantization = Quantization(mix, quantizable(checkpoint.tensors, uses))

        patterns = dict.fromkeys(self._family.required, True) | dict(checkpoint.required)
        required = [pattern for pattern, is_required in patterns.items() if is_required]
        self.weights: nn.Weights = nn.Weights(checkpoint.tensors, self.quantization.matrix_type, required)
        self.config = nn.Config(self._keys, self.weights.shape("token_embd.weight")[0])
        with blaming(self._family):
            self.architecture = self._family(self.config, self.weights)
        self.head = Head(self.config, self.weights)
        self.has_logits = self.architecture.output is not None
        self.generates = self.has_logits and self.head.pooling in (None, "none") and self.head.classifier is None
        """A model that was trained to embed or to score may keep an output matrix, whose text means nothing."""
        self._may_be_inexact = not exact and self._family.has_inexact_path
        self.input_width = self.weights.shape("token_embd.weight")[-1]
        self.layout = Stack(self.weights).layout()

    @property
    def uses_inexact_path(self) -> bool:
        """That path is the slower one on a GPU."""
        return self._may_be_inexact and not self.layout.gpus

    def place(self, layout: Layout) -> None:
        """Until the weights have their data, this can be done any number of times."""
        self.weights.place(layout.tensors)
        self.layout = layout

    def trace(self, settings: ContextSettings, entry: Entry) -> Trace:
        """Builds a new graph."""
        adapters = Adapters(entry.adapters)
        try:
            with blaming(self._family):
                return self._trace(settings, entry, adapters)
        finally:
            # Layers that refer to each other linger, and must not keep an adapter's memory.
            adapters.members, adapters.batch = [], None

    def adaptable(self, settings: ContextSettings) -> Adapters:
        """Its `sites` and `blocks` are what an adapter can change."""
        self._trace(settings, Entry(self.has_logits), adapters := Adapters())
        return adapters

    def ropes(self, settings: ContextSettings) -> list[nn.Rope]:
        return self._build(settings, self.weights, inexact=False)[1].ropes

    def _trace(self, settings: ContextSettings, entry: Entry, adapters: Adapters) -> Trace:
        architecture, _ = self._build(settings, self.weights.adapted(adapters), entry.inexact)
        encoder, first_device = None, next(iter(self.layout.homes.values()), CPU)
        if isinstance(architecture, nn.EncoderDecoder):
            batch = adapters.batch = nn.Batch(first_device)
            encoder = Trace(batch, _wanted(architecture.encode(self._embedded(architecture, batch, entry), batch)))
            if not entry.logits:
                return encoder
        batch = adapters.batch = nn.Batch(first_device)
        hidden = _wanted(architecture.forward(self._embedded(architecture, batch, entry), batch))
        if not entry.logits:
            return Trace(batch, hidden)
        logits = architecture.logits(hidden).named("logits")
        if logits.shape != (OUTPUTS, self.config.vocabulary_size):
            raise ArgumentError(
                f"the logits must be [outputs, {self.config.vocabulary_size}], not {list(logits.shape)}"
            )
        return Trace(batch, logits, encoder, sample(logits))

    def _build(
        self, settings: ContextSettings, weights: nn.Weights, inexact: bool
    ) -> tuple[nn.Architecture, nn.Config]:
        keys = self._keys.overridden(dict(settings.rope.values()))
        has_factor = "rope.scaling.factor" in keys or "rope.scale_linear" in keys
        if "rope_scaling" in settings.rope and settings.rope["rope_scaling"][1] != "none" and not has_factor:
            raise ArgumentError("rope_scaling would have no effect without rope_scale")
        config = nn.Config(keys, self.config.vocabulary_size, settings.n_ctx, inexact=inexact)
        architecture = self._family(config, weights)
        unused = keys.unused_overrides()
        for name, (key, _) in settings.rope.items():
            if f"{self.checkpoint.architecture}.{key}" in unused:
                raise ArgumentError(f"{name} would have no effect with this model and this rope_scaling")
        return architecture, config

    def _embedded(self, architecture: nn.Architecture, batch: nn.Batch, entry: Entry) -> Tensor:
        x = architecture.embed(batch.tokens)
        if not entry.embeddings:
            return x
        # One batch can so hold both kinds of token, and each gets exactly its own values.
        return x * (1 - batch.input("has_embedding", 1)) + batch.input("embeddings", self.input_width)


def _wanted(hidden: object) -> Tensor:
    if not isinstance(hidden, Tensor) or len(hidden.shape) != 2 or hidden.shape[0] not in (TOKENS, OUTPUTS):
        raise ArgumentError(f"forward must return a tensor of [tokens, width], not {hidden!r}")
    return select_outputs(hidden) if hidden.shape[0] == TOKENS else hidden
