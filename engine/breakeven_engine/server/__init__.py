"""The engine's HTTP side: requests in, text out. It imports no torch."""
