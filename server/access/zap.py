"""Who may connect, and as what: CURVE keys and an allow-list of addresses, both enforced through ZAP."""

from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address

import zmq
from zmq.utils import z85

from ...protocol.addresses import host_and_port
from ...system.sockets import Channel
from ..observe.logs import Throttle
from .keys import SERVER_FILE, Role, ServerKeys


def is_local(address: str) -> bool:
    if address.startswith("ipc://"):
        return True
    try:
        return ip_address(host_and_port(address)[0]).is_loopback
    except ValueError:
        return False  # A name or a wildcard may be anything.


class Access:
    def __init__(self, context: zmq.Context, keys_path: str | None, allow: list[IPv4Network | IPv6Network]) -> None:
        self.keys = ServerKeys.read(keys_path) if keys_path else None
        self.own_workers: set[str] = set()  # The public keys of workers that this daemon launches elsewhere.
        self._keys_path = keys_path
        self._allow = allow
        self._throttle = Throttle()
        zap = context.socket(zmq.ROUTER)
        zap.bind("inproc://zeromq.zap.01")
        self._channel = Channel(zap, self._authenticate)

    def guard(self, socket: zmq.Socket, curve: bool) -> None:
        """Call before a TCP bind."""
        if curve and self.keys:
            socket.curve_server = True
            socket.curve_secretkey = self.keys.secret_key.encode()
        if curve or self._allow:
            socket.zap_domain = b"rolloutd"

    def role_of(self, user: str) -> Role | None:
        if not user or self.keys is None:
            return Role.CLIENT
        return Role.WORKER if user in self.own_workers else self.keys.roles.get(user)

    def reload(self) -> None:
        """Take up added and removed keys. The daemon's own stays until a restart."""
        if self.keys and self._keys_path:
            self.keys = ServerKeys(self.keys.public_key, self.keys.secret_key, ServerKeys.read(self._keys_path).roles)

    def close(self) -> None:
        self._channel.close()

    def _authenticate(self, frames: list[zmq.Frame]) -> None:
        """Answer a request of ZeroMQ RFC 27. Without this, CURVE admits whoever knows our public key."""
        route, empty, version, request, _, address, _, mechanism, *credentials = (frame.bytes for frame in frames)
        user = z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
        problem = None
        if self._allow and not self._allows(address.decode()):
            problem = "its address is not in --allow"
        elif self.role_of(user) is None:
            problem = f"its key is not listed in {SERVER_FILE}"
        if problem:
            self._throttle.warning("refused a connection", address=address.decode(), cause=problem)
        self._channel.send((route, empty, version, request, b"400" if problem else b"200", b"", user.encode(), b""))

    def _allows(self, address: str) -> bool:
        try:
            peer = ip_address(address.partition("%")[0])
        except ValueError:
            return False
        peer = (isinstance(peer, IPv6Address) and peer.ipv4_mapped) or peer
        return any(peer in network for network in self._allow)
