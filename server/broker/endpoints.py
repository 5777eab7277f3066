"""Opens the daemon's sockets, and refuses any that would be unsafe."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import structlog
import zmq

from ...protocol.errors import SetupError
from ...protocol.messages import EnvInfo
from ...system.sockets import is_listening, is_socket
from ..access.keys import Role
from ..access.zap import Access, is_local
from ..config import Config
from ..dialect import dialect_named
from ..rundir import RunDir
from .frontend import Endpoint, Frontend
from .router import LINK_QUEUE, Peer, Router

log = structlog.get_logger()


def check_exposure(config: Config) -> None:
    exposed = [address for address in _addresses(config) if not is_local(address)]
    if not exposed:
        return
    if not config.keys and not config.allow:
        raise SetupError(
            f"{exposed[0]} can be reached from other machines, so say who may connect. "
            "Either run `rolloutd keygen keys` and add --keys keys, or list the trainers' addresses "
            "with --allow 10.0.0.0/24 (for verifiers' clients, which have no CURVE). In TOML: `keys` or `allow`."
        )
    if config.model.allowed_urls is None:
        raise SetupError(
            f"{exposed[0]} can be reached from other machines, and a request names the URL that we call. "
            "List the model endpoints with --allow-url http://HOST:8000/v1, or as allowed_urls under [model]."
        )


def _addresses(config: Config) -> dict[str, str | None]:
    """Each address, and the environment whose own it is."""
    addresses: dict[str, str | None] = {config.bind: None}
    for name, env in config.envs.items():
        if env.bind and (other := addresses.get(env.bind)):
            raise SetupError(f"{other} and {name} both bind {env.bind}. Give each its own address.")
        if env.bind:
            addresses[env.bind] = name
    return addresses


class Endpoints:
    def __init__(
        self, context: zmq.Context, config: Config, run_dir: RunDir, frontend: Frontend, access: Access
    ) -> None:
        self.routers: list[Router] = []
        self._context = context
        self._config = config
        self._run_dir = run_dir
        self._frontend = frontend
        self._access = access
        self._public: list[Endpoint] = []

    def bind(self, on_worker_message: Callable[[Peer, list[Any]], None]) -> None:
        config, run_dir = self._config, self._run_dir
        link = Router(self._context.socket(zmq.ROUTER), on_worker_message, self._frontend)
        self.routers.append(link)
        link.channel.socket.sndhwm = LINK_QUEUE
        try:
            link.channel.socket.bind(run_dir.address("workers"))
        except zmq.ZMQError as error:
            raise SetupError(_cannot_bind(run_dir.address("workers"), error.errno)) from None
        self._bind(run_dir.address("control"), None)
        # A guarded port will not tell the daemon's own user where that socket is, so keep one at a known path.
        known = run_dir.path.parent / "control"
        if (config.keys or config.allow) and not is_listening(str(known)):
            self._bind(f"ipc://{known}", None)
        self._public = [self._bind(address, env) for address, env in _addresses(config).items()]
        self.choose_dialects({})

    def choose_dialects(self, infos: dict[str, EnvInfo]) -> None:
        """An endpoint has one dialect and one environment for it, as stock clients name neither."""
        envs = self._config.envs
        dialects = {name: env.dialect or (infos[name].dialect if name in infos else None) for name, env in envs.items()}
        for endpoint in self._public:
            names = [endpoint.env] if endpoint.env else [name for name in envs if not envs[name].bind or len(envs) == 1]
            speakers = {name: dialect for name in names if (dialect := dialects[name])}
            if len(speakers) == 1:
                [(endpoint.dialect_env, dialect)] = speakers.items()
                endpoint.dialect = dialect_named(dialect)
            elif speakers:
                problem = (
                    f"{' and '.join(speakers)} share {endpoint.address}, but verifiers' clients cannot name an "
                    "environment. Give each its own `bind` under [envs.NAME] in the config file."
                )
                if any(envs[name].dialect for name in speakers):
                    raise SetupError(problem)
                log.warning(problem)

    def close(self, linger_ms: int) -> None:
        for router in self.routers:
            router.close(linger_ms)

    def _bind(self, address: str, env: str | None) -> Endpoint:
        config = self._config
        socket = self._context.socket(zmq.ROUTER)
        socket.linger = 0
        local = address.startswith("ipc://")
        endpoint = Endpoint(address, (lambda _: Role.OPERATOR) if local else self._access.role_of, env)
        if not local:
            socket.ipv6 = "[" in address
            stock = env and (config.envs[env].dialect or config.envs[env].env.startswith("verifiers:"))
            self._access.guard(socket, curve=bool(config.keys) and not (stock and config.allow))
        self.routers.append(Router(socket, partial(self._frontend.on_message, endpoint), self._frontend))
        try:
            if local:
                self._bind_file(socket, address.removeprefix("ipc://"))
            else:
                socket.bind(address)
        except zmq.ZMQError as error:
            raise SetupError(_cannot_bind(address, error.errno)) from None
        return endpoint

    def _bind_file(self, socket: zmq.Socket, path: str) -> None:
        # libzmq would delete whatever is there.
        if os.path.lexists(path) and not is_socket(path):
            raise SetupError(f"cannot bind ipc://{path}: that is a file, and not a socket. Choose another with --bind.")
        if is_listening(path):
            raise zmq.ZMQError(zmq.EADDRINUSE)
        self._run_dir.note_socket(path)
        umask = os.umask(0o177)
        try:
            socket.bind(f"ipc://{path}")
        finally:
            os.umask(umask)


def _cannot_bind(address: str, errno: int | None) -> str:
    if errno == zmq.EADDRINUSE:
        return (
            f"cannot bind {address}: the address is already in use. Stop what holds it, or choose another with --bind."
        )
    reason = os.strerror(errno or 0)
    return (
        f"cannot bind {address}: {reason}. Give --bind an IP address of this machine, or a file in a writable folder."
    )
