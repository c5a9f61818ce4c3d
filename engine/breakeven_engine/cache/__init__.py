"""Who holds which page of memory. Plain Python: the tensors belong to the runner."""

from breakeven_engine.cache.prefix import PrefixCache

__all__ = ["PrefixCache"]
