"""Fails unless the ResourceManager on this web port has that many NodeManagers."""

import http.client
import json
import sys

if __name__ == "__main__":
    port, wanted = map(int, sys.argv[1:])
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    connection.request("GET", "/ws/v1/cluster/metrics")
    active = json.load(connection.getresponse())["clusterMetrics"]["activeNodes"]
    sys.exit(f"{active} of {wanted} NodeManagers have joined." if active < wanted else 0)
