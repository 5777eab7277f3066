"""The Compose file and its Prometheus config, read by the programs that they are for."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.deploy.helpers import DEPLOY
from tests.rigs import netns
from tests.shared_data import ROOT, unavailable

pytestmark = [pytest.mark.rig, pytest.mark.timeout(600)]


def compose():
    if program := shutil.which("docker-compose"):
        return program
    if not shutil.which("micromamba"):
        unavailable("neither docker-compose nor micromamba is installed")
    return subprocess.check_output([ROOT / "tests/rigs/compose.sh"], text=True).strip()


def test_compose_accepts_the_file_and_prometheus_scrapes_the_image_s_port():
    command = netns.command([compose(), "--file", DEPLOY / "compose.yaml", "config", "--format", "json"])
    services = json.loads(subprocess.check_output(command))["services"]
    mounted = {volume["target"]: Path(volume["source"]) for volume in services["prometheus"]["volumes"]}
    [job] = yaml.safe_load(mounted["/etc/prometheus/prometheus.yml"].read_text())["scrape_configs"]
    [target] = job["static_configs"][0]["targets"]
    name, port = target.split(":")
    build = services[name]["build"]
    assert f"ROLLOUTD_HTTP=0.0.0.0:{port} " in Path(build["context"], build["dockerfile"]).read_text()


def test_promtool_accepts_the_prometheus_config():
    if not shutil.which("promtool"):
        unavailable("promtool is not installed")
    subprocess.run(["promtool", "check", "config", DEPLOY / "prometheus.yml"], check=True)
