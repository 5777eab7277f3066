import socket

from tests.daemon import Daemon


def test_a_drain_asks_systemd_for_more_time_than_drain_timeout(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(60)
        with Daemon("arithmetic", "--drain-timeout", 3600, env={"NOTIFY_SOCKET": systemd.getsockname()}) as daemon:
            assert systemd.recv(4096).startswith(b"READY=1\n")
            daemon.process.terminate()
            said = dict(line.split("=") for line in systemd.recv(4096).decode().splitlines())
    assert said["STOPPING"] == "1"
    assert 3600e6 < int(said["EXTEND_TIMEOUT_USEC"]) < 4000e6
