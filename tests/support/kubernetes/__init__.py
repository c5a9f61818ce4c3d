"""A real Kubernetes for tests, with no Docker and no registry."""
