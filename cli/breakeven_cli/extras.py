"""Only the engine needs torch, so it is an extra that other commands do without."""

from importlib.machinery import PathFinder

from breakeven_core.errors import ConfigError

ENGINE_MODULES = ("torch", "llguidance", "psutil", "redis", "safetensors", "xxhash")


def require_engine() -> None:
    # `main` hides torch from `importlib.util.find_spec`.
    if missing := [name for name in ENGINE_MODULES if not PathFinder.find_spec(name)]:
        raise ConfigError(
            f"the engine needs {', '.join(missing)}: install Breakeven again with its `engine` "
            'extra, as in `pip install ".[engine]"` in its checkout, or '
            '`pip install "breakeven[engine] @ git+URL"`'
        )
