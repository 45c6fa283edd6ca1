"""Feed-forward networks: dense, and a mixture of experts."""

from pyllm._graph import Tensor, expert_matmul, moe_route, silu
from pyllm.nn.config import Config
from pyllm.nn.layers import Linear
from pyllm.nn.weights import Weights


class MLP:
    """down(silu(gate(x)) * up(x)). `suffix` ends the weights' names."""

    def __init__(self, config: Config, weights: Weights, hidden: int, suffix: str = "") -> None:
        self.gate = Linear(weights / f"ffn_gate{suffix}", config.width, hidden)
        self.up = Linear(weights / f"ffn_up{suffix}", config.width, hidden)
        self.down = Linear(weights / f"ffn_down{suffix}", hidden, config.width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(silu(self.gate(x)) * self.up(x))


class Experts:
    """Sends each token through its best few MLPs and sums the results, plus that of a shared MLP if there is one."""

    def __init__(self, config: Config, weights: Weights, hidden: int) -> None:
        self.used = config.experts_used
        self.router = Linear(weights / "ffn_gate_inp", config.width, config.experts)
        self.hidden = hidden
        merged = "ffn_gate_up_exps.weight" in weights
        self.inward = [
            (weights / name).matrix(config.experts, 2 * hidden if merged else hidden, config.width)
            for name in (["ffn_gate_up_exps"] if merged else ["ffn_gate_exps", "ffn_up_exps"])
        ]
        self.down = (weights / "ffn_down_exps").matrix(config.experts, config.width, hidden)
        shared_width = config.count("expert_shared_feed_forward_length", 0, least=0)
        self.shared = MLP(config, weights, shared_width, "_shexp") if shared_width else None

    def __call__(self, x: Tensor) -> Tensor:
        choices, shares = moe_route(self.router(x), self.used, normalize=True)
        inner = [expert_matmul(matrix, x, choices) for matrix in self.inward]
        gate, up = inner[0][..., : self.hidden], inner[-1][..., -self.hidden :]
        routed = (expert_matmul(self.down, silu(gate) * up, choices) * shares[..., None]).sum(axis=-2)
        return routed + self.shared(x) if self.shared else routed
