"""The socket by which the unit's reload and `docker exec` reach a guarded daemon without a key."""

import json
import stat

from tests.daemon import Daemon, rolloutd


def guarded(**options):
    return Daemon("arithmetic", "--workers", "1", "--allow", "127.0.0.1", **options)


def pid_behind(socket):
    return json.loads(rolloutd("status", "--json", "--timeout", 60, "--connect", f"ipc://{socket}").stdout)["pid"]


def test_the_control_socket_is_private_passes_to_a_successor_and_is_not_taken_by_a_neighbour():
    with guarded() as daemon:
        socket = daemon.state_dir / "control"
        assert stat.S_IMODE(socket.stat().st_mode) == 0o600
        daemon.kill()
        daemon.start()
        with guarded(state_dir=daemon.state_dir):
            pass
        assert pid_behind(socket) == daemon.pid
        daemon.stop()
        assert list(daemon.state_dir.iterdir()) == []
