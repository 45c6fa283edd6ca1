"""What Prometheus reads."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pyllm import Model

_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_MEANINGS = {"prompt": "Prompt tokens that were computed", "decode": "Tokens generated after a completion's first"}


class Metrics(Collector):
    """Counts what the routes see, and asks the model for the rest at each scrape."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("pyllm_requests", "HTTP requests that ended", ["route", "status"], registry=registry)
        self.cached_tokens = Counter("pyllm_cached_tokens", "Prompt tokens found in the cache", registry=registry)
        self.first_token = Histogram(
            "pyllm_time_to_first_token_seconds",
            "From a request to its first token",
            buckets=_BUCKETS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        now = self._model._generator.activity()
        for phase, (tokens, seconds) in {"prompt": now.prompts, "decode": now.decoding}.items():
            yield CounterMetricFamily(f"pyllm_{phase}_tokens", _MEANINGS[phase], tokens)
            yield CounterMetricFamily(f"pyllm_{phase}_seconds", "The time that steps spent on those", seconds)
            rate = tokens / seconds if seconds else 0
            yield GaugeMetricFamily(f"pyllm_{phase}_tokens_per_second", "Their ratio, since the start", rate)
        yield GaugeMetricFamily("pyllm_requests_running", "Completions that take part in steps", now.running)
        yield GaugeMetricFamily("pyllm_requests_waiting", "Completions that wait for a place or memory", now.waiting)
        yield GaugeMetricFamily("pyllm_cache_used_bytes", "The cache in use, kept prefixes included", now.cache_used)
        yield GaugeMetricFamily("pyllm_cache_limit_bytes", "The most that it may take", now.cache_limit)
