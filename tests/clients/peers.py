"""Runs programs in a trainer's own environment, off the network: TRL, verl and Ray all report usage by default."""

import os
import subprocess

from tests.rigs import netns, ray_cluster
from tests.shared_data import ROOT

QUIET = ray_cluster.QUIET | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}


def python_of(trainer):
    subprocess.run([ROOT / f"tests/rigs/{trainer}.sh"], check=True)
    return ROOT / f".peers/{trainer}/bin/python"


def run_offline(*argv):
    subprocess.run(netns.command(argv), cwd=ROOT, env=netns.without_proxies(os.environ) | QUIET, check=True)


def run_cases(trainer, *options, cases=None):
    # Plugins by name, since those of .peers/torch show through, and may not fit this environment's packages.
    plugins = "--disable-plugin-autoload", "-p", "pytest_asyncio.plugin", "-p", "pytest_timeout"
    pytest = "-m", "pytest", "-q", *plugins, "-p", "no:cacheprovider", "--timeout", "900"
    run_offline(python_of(trainer), *pytest, *options, f"tests/clients/{cases or trainer}_cases.py")
