"""A real one-node Kubernetes cluster for the tests, with no Docker engine and no image registry.

It needs root, and lives in network, PID, mount and cgroup namespaces of its own, with no route out.
Only the standard library is used, so that it can be installed before anything else is.
"""
