"""Server addresses as users type them."""


def api_root(url: str) -> str:
    """With its scheme, and without `/v1`."""
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
