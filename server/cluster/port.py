"""Reserves the cluster's port for Ray Serve's proxy while a local Ray starts."""

import os
import socket

from formwork.server.http.listener import bind


def reserve(host: str, port: int) -> socket.socket:
    """Binds the cluster's port to reserve it, or exits with the reason. Close it once Serve's proxy listens.

    Left free, the port could go to one of Ray's own sockets, or to a second cluster, whose proxy would then
    share it with ours. Only a socket with SO_REUSEPORT, as the proxy's is, can join this one.
    """
    reservation = bind(host, port)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    os.environ["SERVE_SOCKET_REUSE_PORT_ENABLED"] = "1"
    return reservation
