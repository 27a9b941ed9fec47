"""One guard for each way in which recovery can collapse a cluster."""
