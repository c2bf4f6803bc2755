"""The control channel unpickles nothing from anyone who lacks the secret."""

import contextlib
import os
import pickle
import socket
import struct
import threading

import pytest

from tfos_app.control import network
from tfos_app.control.channel import Secret, connect, serve
from tfos_app.errors import LaunchError


@contextlib.contextmanager
def echo_server(secret):
    def echo(channel):
        for message in channel:
            channel.send(message)

    listener = network.bind("127.0.0.1", None)
    with serve(listener, secret, echo):
        yield listener.getsockname()


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def framed(message):
    payload = pickle.dumps(message)
    return struct.pack("!Q", len(payload)) + payload


def test_only_a_client_with_the_secret_is_heard(tmp_path):
    secret = Secret()
    with echo_server(secret) as address, socket.create_connection(address) as silent:
        with pytest.raises(ConnectionError):
            connect(address, Secret(), 5)
        for prefix in (b"", bytes(64)):
            with (
                socket.create_connection(address, 5) as stranger,
                contextlib.suppress(ConnectionError),
            ):
                stranger.sendall(prefix + framed(MakesFolder(tmp_path / "stranger")))
                while stranger.recv(1024):
                    pass
        with contextlib.closing(connect(address, secret, 5)) as channel:
            channel.send([MakesFolder(tmp_path / "member"), bytes(5_000_000)])
            assert len(next(iter(channel))[1]) == 5_000_000
        assert len(silent.recv(1024)) == 32
    assert [path.name for path in tmp_path.iterdir()] == ["member"]


def test_a_client_refuses_a_server_without_the_secret():
    def pretend():
        with listener.accept()[0] as connection:
            connection.sendall(bytes(32))
            # Reflecting the client's own proof must not pass.
            connection.sendall(connection.recv(64, socket.MSG_WAITALL)[32:])

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=pretend).start()
        with pytest.raises(ConnectionRefusedError, match="secret"):
            connect(listener.getsockname(), Secret(), 5)


def test_choosing_a_network():
    assert network.address_on("lo") == network.address_on("127.0.0.0/8") == "127.0.0.1"
    assert network.address_on("127.0.0.3") == "127.0.0.3"
    with pytest.raises(LaunchError, match=r"no address on 'eth99'; it has lo 127\.0\.0\.1"):
        network.address_on("eth99")
