"""HOST:PORT, where node 0 listens."""

from ..errors import Refusal

DEFAULT_PORT = 29500


def parse_endpoint(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, str(DEFAULT_PORT)
    bare_ipv6 = ":" in host and not host.startswith("[")
    if not host or bare_ipv6 or not port.isdecimal() or not 0 < int(port) < 65536:
        raise Refusal(
            f"The rendezvous endpoint {text!r} is not HOST:PORT. Give node 0's address and a port "
            "from 1 to 65535, as in node0:29500 or [fd00::1]:29500."
        )
    return host.strip("[]"), int(port)


def format_endpoint(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
