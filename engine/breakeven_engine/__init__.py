"""The inference engine: server → scheduler → cache → runner → models → kernels."""
