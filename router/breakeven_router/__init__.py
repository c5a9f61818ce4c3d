"""The proxy that sends each request to the engine where it costs least."""
