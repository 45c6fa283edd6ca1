"""What a `SamplerChain` is made of. docs/sampling.md defines each."""

from pyllm.samplers.chain import SamplerChain
from pyllm.samplers.choosers import AdaptiveP, Dist, Greedy, Mirostat, MirostatV2
from pyllm.samplers.filters import XTC, DynamicTemperature, MinP, Temperature, TopK, TopNSigma, TopP, Typical
from pyllm.samplers.grammar import Grammar
from pyllm.samplers.penalties import DRY, LogitBias, Penalties
from pyllm.samplers.pipeline import Candidates
from pyllm.samplers.sampler import Sampler

__all__ = [
    "DRY",
    "XTC",
    "AdaptiveP",
    "Candidates",
    "Dist",
    "DynamicTemperature",
    "Grammar",
    "Greedy",
    "LogitBias",
    "MinP",
    "Mirostat",
    "MirostatV2",
    "Penalties",
    "Sampler",
    "SamplerChain",
    "Temperature",
    "TopK",
    "TopNSigma",
    "TopP",
    "Typical",
]
