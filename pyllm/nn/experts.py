"""A mixture of experts."""

from pyllm._graph import Tensor, moe_route, sigmoid, silu
from pyllm.nn.config import Config
from pyllm.nn.feed_forward import MLP
from pyllm.nn.layers import ExpertLinear, Linear
from pyllm.nn.norms import Layer
from pyllm.nn.weights import Weights

_SOFTMAX, _SIGMOID = 1, 2


class Router:
    """Chooses each token's experts and their weights. The keywords are the family's rule, where the file is silent.

    A group of experts is scored by the sum of its best `group_terms`.
    """

    def __init__(
        self, config: Config, weights: Weights, *, normalize: bool = True, sigmoid: bool = False, group_terms: int = 2
    ) -> None:
        self.name, experts = weights.name("ffn"), config.count("expert_count")
        self.bias = weights.optional("exp_probs_b.bias", experts)
        gating = config.count("expert_gating_func", 0, least=0, most=_SIGMOID)
        self.sigmoid = gating == _SIGMOID if gating else sigmoid
        self.normalize = config.keys.flag("expert_weights_norm", normalize)
        self.scale = config.positive("expert_weights_scale", 1)

        self.groups = config.count("expert_group_count", 1, least=0) or 1
        self.groups_used = config.count("expert_group_used_count", most=self.groups) if self.groups > 1 else 1
        group_size = config.quotient(experts, "expert_group_count", self.groups)
        self.group_terms = min(group_terms, group_size)
        self.used = config.count("expert_used_count")
        if self.used > self.groups_used * group_size:
            raise config.keys.invalid("expert_used_count", f"at most the {self.groups_used * group_size} experts")
        self.logits = Linear(weights / "ffn_gate_inp", config.width, experts)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        choices, shares = moe_route(
            self.logits(x),
            self.used,
            sigmoid=self.sigmoid,
            normalize=self.normalize,
            bias=self.bias,
            groups=self.groups,
            groups_used=self.groups_used,
            group_terms=self.group_terms,
        )
        shares = shares if self.scale == 1 else shares * self.scale
        return choices.named(f"{self.name}_choices"), shares.named(f"{self.name}_shares")


class Experts:
    """Sends each token through its best few gated MLPs and sums the results, plus that of a shared MLP if there is one.

    Their width is "expert_feed_forward_length", or else that of the stored matrices.
    """

    def __init__(
        self, config: Config, weights: Weights, *, router: Router | None = None, activation: Layer = silu
    ) -> None:
        self.router = router or Router(config, weights)
        self.activation = activation
        declared_width = config.count("expert_feed_forward_length", 0, least=0)
        if not declared_width and "feed_forward_length" in config.keys:
            _ = config.feed_forward_widths  # It then describes the experts, and must make sense.
        self.hidden = declared_width or weights.shape("ffn_down_exps.weight")[-1]
        merged = "ffn_gate_up_exps.weight" in weights
        self.inward = [
            ExpertLinear(weights / name, config.experts, config.width, (1 + merged) * self.hidden)
            for name in (["ffn_gate_up_exps"] if merged else ["ffn_gate_exps", "ffn_up_exps"])
        ]
        self.down = ExpertLinear(weights / "ffn_down_exps", config.experts, self.hidden, config.width)

        self.shared = self.shared_gate = None
        declared = (config.count(f"expert_shared_{key}", 0, least=0) for key in ("count", "feed_forward_length"))
        if any(declared) or weights.expects("ffn_up_shexp.weight"):
            # Converters disagree on whether the key for this width counts all the shared experts.
            width = weights.shape("ffn_up_shexp.weight")[0]
            self.shared = MLP(config, weights, width, "_shexp", activation=activation)
            if weights.expects("ffn_gate_inp_shexp.weight"):
                self.shared_gate = Linear(weights / "ffn_gate_inp_shexp", config.width, 1)

    def __call__(self, x: Tensor, routed_by: Tensor | None = None) -> Tensor:
        choices, shares = self.router(x if routed_by is None else routed_by)
        inner = [projection(x, choices) for projection in self.inward]
        gated = self.gated(inner[0][..., : self.hidden], inner[-1][..., -self.hidden :])
        routed = (self.down(gated, choices) * shares[..., None]).sum(axis=-2)
        if self.shared is None:
            return routed
        return routed + (self.shared(x) * sigmoid(self.shared_gate(x)) if self.shared_gate else self.shared(x))

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        """Joins an expert's two products."""
        return self.activation(gate) * up
