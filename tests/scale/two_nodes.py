"""Serves a Ray cluster of two nodes with a core each, until its input closes."""

import sys
from unittest.mock import patch

from ray.cluster_utils import Cluster

# The API server would ask clouds' metadata addresses, even with the dashboard off.
with patch("ray._private.node.Node.start_api_server"), patch("ray._private.node.Node.start_monitor"):
    cluster = Cluster()
    for _ in range(2):
        cluster.add_node(num_cpus=1, object_store_memory=80 << 20, include_dashboard=False)
try:
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
