"""Tests on a real one-node Kubernetes cluster."""
