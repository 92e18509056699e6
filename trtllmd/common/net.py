"""Network addresses as text."""


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reach(bound: str, asked_at: str | None = None) -> str:
    """Where to connect to a server that is bound to `bound`, for a caller who knows `asked_at`."""
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound)
    return (asked_at or loopback) if loopback else bound
