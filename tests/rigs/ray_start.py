"""`ray start ARGS`, without the calls that Ray makes to outside hosts. Run by .peers/ray's Python.

With usage statistics off, Ray's dashboard process still reports that they are off, and asks three clouds' metadata
services where it is. So it is not started. Ray also finds its own address by routing to a public DNS server, unless
it believes that it cannot be in a cluster; ray_cluster.py tells that to all of its processes, and here we undo it for
the one check that would refuse a second node.
"""

import os
import sys

from ray._private import node, ray_constants, services
from ray.scripts.scripts import main

assert hasattr(node.Node, "start_api_server") and not ray_constants.ENABLE_RAY_CLUSTER, "read this release's source"
node.Node.start_api_server = lambda *_, **__: None
services.node_ip_address_from_perspective = lambda *_: os.environ["NODE_IP"]
ray_constants.ENABLE_RAY_CLUSTER = True
sys.argv[1:1] = ["start", "--block", "--disable-usage-stats", "--node-ip-address", os.environ["NODE_IP"]]
main()
