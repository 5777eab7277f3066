"""The `prime` runtime: each sandbox is a virtual machine at Prime Intellect."""

from importlib.util import find_spec

from ...protocol.errors import missing_extra

if not (find_spec("prime_sandboxes") and find_spec("prime_tunnel")):
    raise missing_extra("the prime runtime", "prime")

from .runtime import PrimeRuntime

__all__ = ["PrimeRuntime"]
