"""The adapter's own counters. vLLM's metrics are served after them, unchanged."""

from prometheus_client import CollectorRegistry, Counter


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.batches = self._counter("event_batches", "Batches of KV events that were read.")
        self.garbled = self._counter("garbled_event_batches", "Batches that could not be read.")
        self.gaps = self._counter("event_gaps", "Times that a cache had to be learnt again.")
        self.retokenized = self._counter(
            "retokenized_prompts", "Prompts for which vLLM made other tokens than the router."
        )

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(f"breakeven_adapter_{name}", meaning, registry=self.registry)
