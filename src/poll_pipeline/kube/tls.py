"""One TLS context for all execs. The client would make one for each, and public authorities take most of a MiB."""

import os
import ssl
from collections.abc import Hashable
from functools import lru_cache

import certifi
from kubernetes.client import Configuration


def shared_context(configuration: Configuration) -> ssl.SSLContext:
    authorities = (configuration.ssl_ca_cert or certifi.where()) if configuration.verify_ssl else None
    files = authorities, configuration.cert_file, configuration.key_file
    stats = (os.stat(file) for file in files if file)
    return _context(*files, tuple((stat.st_ino, stat.st_mtime_ns) for stat in stats))


@lru_cache(maxsize=4)
def _context(
    authorities: str | None, certificate: str | None, key: str | None, _versions: Hashable
) -> ssl.SSLContext:
    """`_versions` gives certificates that were rotated in place a new context."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authorities:
        context.load_verify_locations(authorities)
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(certificate, key)
    return context
