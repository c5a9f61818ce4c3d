"""One file per family, which maps its config and weight names to layers."""
