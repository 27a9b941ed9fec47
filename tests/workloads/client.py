"""A bare HTTP client for server.py. It never reads ahead, so a workload decides what stays unread."""

import re
import socket
import ssl

from server import CHUNK

TLS_1_2, TLS_1_3 = ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3


def connect(job, tls=None):
    host, port = job.server.rsplit(":", 1)
    connection = socket.create_connection((host, int(port)))
    if tls is None:
        return connection
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE  # the server's certificate is a throwaway
    context.maximum_version = tls
    return context.wrap_socket(connection)


def send_head(connection, method, path, length=0):
    connection.sendall(f"{method} {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n".encode())


def read_head(connection):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        head += b"".join(read_body(connection, 1))
    return head


def get(connection, path):
    """Ask for `path`, and return how many bytes of it the server will send."""
    send_head(connection, "GET", path)
    return int(re.search(rb"X-Will-Send: (\d+)", read_head(connection))[1])


def read_body(connection, length):
    while length:
        if not (data := connection.recv(min(length, CHUNK))):
            raise ConnectionError("the server closed the connection early")
        length -= len(data)
        yield data


def download(job, behaviour, tls=None, windows=0.5, leave_unread=0):
    """Read what the server sends, and return the connection, still open."""
    connection = connect(job, tls)
    length = get(connection, job.path(behaviour, windows))
    for _ in read_body(connection, length - leave_unread):
        pass
    connection.sendall(b"\n")  # the read receipt that the server awaits before it hangs up
    return connection


def upload(connection, path, chunks):
    send_head(connection, "POST", path, chunks * CHUNK)
    for _ in range(chunks):
        connection.sendall(bytes(CHUNK))
