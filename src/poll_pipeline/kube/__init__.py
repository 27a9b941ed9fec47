"""The only place that imports the kubernetes client."""
