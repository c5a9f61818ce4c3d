"""Serving under random faults, with every answer checked against an engine that caches nothing."""
