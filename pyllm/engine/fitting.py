"""Places a network as it was asked to be, within the free memory of the GPUs."""

import bisect
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from pyllm._graph import CPU, describe_gpu
from pyllm.engine.devices import DeviceRequest, device_name, format_bytes
from pyllm.engine.footprint import Bytes, Footprint, weight_bytes
from pyllm.engine.gpus import Gpus
from pyllm.engine.layout import Layout, Stack
from pyllm.engine.network import Network
from pyllm.engine.options import ContextSettings
from pyllm.errors import OutOfMemoryError

# For the kernels' workspaces, which take up to 350 MB in each of a runner's two plans, and for the driver.
_MARGIN = 768 << 20
_MARGINS_IN_A_SMALL_CARD = 8
# Models are trained for far more tokens than most calls use. Without an `n_ctx`, this many have to fit.
_SHORT_CONTEXT = 4096
_LARGEST_CACHE = 2**63


class Fit(NamedTuple):
    reason: str
    """Why no more of the model is on GPUs, if any of it is not."""
    cache_bytes: int | None = None
    """The default for that option, if any of the cache is on a GPU."""
    warnings: tuple[str, ...] = ()


def fit(network: Network, options: Mapping[str, Any], request: DeviceRequest, gpus: Gpus) -> Fit:
    """Takes a network that is on the CPU, and leaves it placed. `options` are those that were given for contexts."""
    stack = Stack(network.weights, request.overrides)
    if not gpus.devices and not stack.layout().gpus:
        return Fit(gpus.absence)
    fitter = _Fitter(network, options, stack, request.shares, gpus.devices)
    n_ctx, warnings = fitter.settings.n_ctx, []
    length = n_ctx if "n_ctx" in options or request.layer_count is None else min(n_ctx, _SHORT_CONTEXT)

    if request.layer_count is not None:
        count = min(request.layer_count, len(stack.layers))
        layout = fitter.fitting(length, count) or fitter.proportional(count)
        reason = request.cause if count < len(stack.layers) else ""
    elif whole := fitter.fitting(length, len(stack.layers)):
        layout, reason = whole, ""
    else:
        layout, reason = fitter.largest_part(length), f"no more fits beside the cache for n_ctx={n_ctx}"
        if not layout.gpus:
            warnings.append(f"the model runs on the CPU, since no layer fits in {fitter.describe_free()}")
        elif "n_ctx" not in options and (most := fitter.longest_for_all_layers()) >= _SHORT_CONTEXT:
            warnings.append(
                f"a part of the model runs on the CPU, to leave room for the cache of {n_ctx:,} tokens; "
                f"all of it fits on the GPU with n_ctx={most} or less"
            )
    fitter.require_room(layout, length)

    network.place(layout)
    footprint = Footprint(network, fitter.settings)
    if (longest := fitter.longest(footprint, length, n_ctx)) < n_ctx:
        warnings.append(
            f"the GPU has room for the cache of about {longest:,} of the model's {n_ctx:,} tokens; "
            "give a smaller n_ctx, or use device='auto' to make room for all"
        )
    if not reason and CPU in layout.devices:
        reason = "tensor_devices keeps the rest there"
    return Fit(reason, fitter.cache_limit(footprint, length), tuple(warnings))


class _Fitter:
    """Tries layouts by placing the network and measuring its graphs, so that it needs no model of their sizes."""

    def __init__(
        self,
        network: Network,
        options: Mapping[str, Any],
        stack: Stack,
        shares: Mapping[int, float] | None,
        gpus: Collection[int],
    ) -> None:
        self.settings = ContextSettings.parse(options, network.config.context_length)
        self._network, self._stack = network, stack
        self._is_cache_bounded = "cache_bytes" in options
        cards = {device: describe_gpu(device) for device in sorted({*gpus, *stack.layout().gpus})}
        self._free: dict[int, int] = {device: card["free_bytes"] for device, card in cards.items()}
        self._margins: dict[int, int] = {
            device: min(_MARGIN, card["total_bytes"] // _MARGINS_IN_A_SMALL_CARD) for device, card in cards.items()
        }
        # In whole percent, so that equal cards get equal shares.
        most = max(1, *self._free.values())
        self._shares = shares or {device: max(round(100 * self._free[device] / most), 1) for device in gpus}
        self._may_shift_layers = shares is None and len(gpus) > 1

    def proportional(self, count: int, **spared: Any) -> Layout:
        """With the last `count` layers shared out among the GPUs."""
        gpus, ends = list(self._shares), list(itertools.accumulate(self._shares.values()))
        devices = [gpus[bisect.bisect(ends, layer * ends[-1] / count)] for layer in range(count)]
        return self._stack.layout(devices, **spared)

    def fitting(self, length: int, count: int, **spared: Any) -> Layout | None:
        """Any layout with `count` layers on GPUs that has room for `length` tokens."""
        if self._fits(layout := self.proportional(count, **spared), length):
            return layout
        if self._may_shift_layers and self._fits(layout := self._filled(length, count, **spared), length):
            return layout
        return None

    def largest_part(self, length: int) -> Layout:
        """Gives up what costs least first: tables, then experts, of which a token reads few, and then whole layers."""
        layers, experts = len(self._stack.layers), len(self._stack.experts)
        steps = [(count, experts) for count in range(layers)] + [(layers, spared) for spared in range(experts, -1, -1)]

        def attempt(step: int) -> Layout | None:
            count, spared = steps[step]
            return self.fitting(length, count, spares_tables=True, spared_experts=spared)

        return attempt(_largest(0, len(steps) - 1, attempt)) or self._stack.layout()

    def require_room(self, layout: Layout, length: int) -> None:
        self._network.place(layout)
        footprint = Footprint(self._network, self.settings)
        needs = self._needs(footprint, length).items()
        problems = [self._describe_need(gpu, need, length) for gpu, need in needs if sum(need) > self._room(gpu)]
        if not problems:
            return
        advice = [f"n_ctx={longest}"] if (longest := self.longest(footprint, 0, length)) else []
        most = len(self._stack.layers) if self._shares else 0
        if count := _largest(0, most, lambda count: self.fitting(length, count)):
            advice.append(f"n_gpu_layers={count}")
        if self._stack.experts:
            advice.append("tensor_devices={'*_exps.*': 'cpu'}")
        advice += ["fewer tensor_devices on GPUs"] if self._stack.layout().gpus else []
        advice += ["a smaller batch_size or quantization", "or device='auto' alone, which fits what it can"]
        raise OutOfMemoryError(f"the model needs {', and '.join(problems)}; try {', '.join(advice)}")

    def longest(self, footprint: Footprint, least: int, most: int) -> int:
        """The most tokens that there is room for, if that is more than `least`."""
        return _largest(least, most, lambda length: self._has_room(footprint, length, self._free))

    def longest_for_all_layers(self) -> int:
        self._network.place(self.proportional(len(self._stack.layers)))
        return self.longest(Footprint(self._network, self.settings), 0, self.settings.n_ctx)

    def cache_limit(self, footprint: Footprint, length: int) -> int | None:
        """The size, on all devices together, at which the cache fills the first of them."""
        cache, needs = footprint.cache(self.settings.n_ctx), self._needs(footprint, length)
        sequences = [
            (self._room(device) - need.weights - need.buffers) / cache[device]
            for device, need in needs.items()
            if need.cache
        ]
        if not sequences or self._is_cache_bounded:
            return None
        limit = max(min(sequences) * cache.sum(), footprint.cache(length).sum())
        on_host = self.settings.cache_bytes * cache.sum() / cache[CPU] if cache[CPU] else _LARGEST_CACHE
        return int(min(limit, on_host))

    def describe_free(self) -> str:
        free = " and ".join(f"the {format_bytes(free)} free on {device_name(gpu)}" for gpu, free in self._free.items())
        return f"{free}, with the cache for n_ctx={self.settings.n_ctx}"

    def _describe_need(self, gpu: int, need: Bytes, length: int) -> str:
        need = need._replace(buffers=need.buffers + self._margins[gpu])
        total, free, weights, cache, buffers = map(format_bytes, (sum(need), self._free[gpu], *need))
        return (
            f"{total} on {device_name(gpu)}, where {free} is free "
            f"({weights} of weights, {cache} of cache for {length:,} tokens, and {buffers} of buffers)"
        )

    def _filled(self, length: int, count: int, **spared: Any) -> Layout:
        """Layers differ in size. So each GPU takes all that it can, from the last on, and the first takes the rest."""
        first, *others = self._shares
        taken: list[int] = []

        def layout(more: list[int]) -> Layout:
            return self._stack.layout([first] * (count - len(more) - len(taken)) + more + taken, **spared)

        def most_for(gpu: int) -> int:
            return _largest(0, count - len(taken), lambda more: self._fits(layout([gpu] * more), length, [gpu]))

        for gpu in reversed(others):
            taken[:0] = [gpu] * most_for(gpu)
        return layout([])

    def _fits(self, layout: Layout, length: int, gpus: Collection[int] = ()) -> bool:
        self._network.place(layout)
        gpus, weights = gpus or layout.gpus, weight_bytes(self._network)
        if any(weights[gpu] > max(self._room(gpu), 0) for gpu in gpus):  # This takes no tracing.
            return False
        return self._has_room(Footprint(self._network, self.settings), length, gpus)

    def _has_room(self, footprint: Footprint, length: int, gpus: Collection[int]) -> bool:
        needs = self._needs(footprint, length)
        return all(sum(need) <= self._room(gpu) for gpu, need in needs.items() if gpu in gpus)

    def _needs(self, footprint: Footprint, length: int) -> dict[int, Bytes]:
        needs = footprint.at(length)
        cache = sum(need.cache for need in needs.values())
        share = self.settings.cache_bytes / cache if self._is_cache_bounded and cache > self.settings.cache_bytes else 1
        return {gpu: need._replace(cache=int(need.cache * share)) for gpu, need in needs.items() if gpu != CPU}

    def _room(self, gpu: int) -> int:
        return self._free[gpu] - self._margins[gpu]


def _largest(least: int, most: int, holds: Callable[[int], object]) -> int:
    """The largest number for which something holds, given that it does for all below. At worst `least`."""
    return least + bisect.bisect_left(range(least + 1, most + 1), True, key=lambda number: not holds(number))
