"""Counts the GPU time that the fleet holds and loses, and keeps the count in the cluster."""
