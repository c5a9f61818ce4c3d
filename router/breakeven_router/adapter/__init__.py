"""The adapter: it runs beside one stock vLLM, and speaks the engine protocol for it."""
