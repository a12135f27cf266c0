"""The address that a server listens on."""

import ipaddress
import logging
import socket

from hdtrain.errors import UserError

log = logging.getLogger(__name__)


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Before the model is read, so that a port in use is refused at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("Anyone who can reach %s can use the model. Set HDTRAIN_API_KEY, or give --api-key.", host)
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
