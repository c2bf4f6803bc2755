"""The channel unpickles nothing from anyone who lacks the secret, and shows them nothing."""

import contextlib
import errno
import os
import pickle
import queue
import random
import select
import socket
import struct
import threading

import pytest

from tfos_app.cluster.channel import Outbox, Secret, connect, serve
from tfos_app.errors import LaunchError
from tfos_app.system import network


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


def sealed(channel, message):
    return channel._encryptor.encrypt(pickle.dumps(message))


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


def test_a_server_outlasts_a_failed_accept(monkeypatch):
    def accept(listener):
        if not failures:
            failures.append(error := OSError(errno.EMFILE, "Too many open files"))
            raise error
        return real(listener)

    failures, real, secret = [], socket.socket.accept, Secret()
    monkeypatch.setattr(socket.socket, "accept", accept)
    with echo_server(secret) as address, contextlib.closing(connect(address, secret, 5)) as channel:
        channel.send("heard")
        assert failures and next(iter(channel)) == "heard"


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


@contextlib.contextmanager
def both_ends():
    listener, secret, admitted = network.bind("127.0.0.1", None), Secret(), queue.SimpleQueue()
    with (
        serve(listener, secret, admitted.put),
        contextlib.closing(connect(listener.getsockname(), secret, 5)) as client,
        contextlib.closing(admitted.get(timeout=5)) as server,
    ):
        yield client, server


@pytest.mark.timeout(60)
def test_a_peer_that_reads_late_blocks_no_post_and_gets_all_in_order():
    draw = random.Random(0)
    sent = [draw.randbytes(draw.choice([0, 9, 70_000, 3_000_000])) for _ in range(60)]
    with both_ends() as (client, server):
        outbox, incoming = Outbox(server), iter(client)
        for _ in range(2):
            for message in sent:
                outbox.post(message)
            assert [next(incoming) for _ in sent] == sent


@pytest.mark.timeout(60)
def test_messages_arrive_whole_however_the_bytes_are_cut():
    draw, sent, received = random.Random(0), [b"", "a", list(range(500)), None, bytes(999)] * 9, []
    with both_ends() as (client, server):
        rest = b"".join(sealed(client, message) for message in [*sent, "cut short"])[:-1]
        assert server.arrived() == []
        while rest:
            rest = rest[client._socket.send(rest[: draw.choice([1, 7, 8, 9, 3000])]) :]
            select.select([server], [], [])
            received += server.arrived()
        client.close()
        while (last := server.arrived()) is not None:
            received += last
    assert received == sent


@pytest.mark.parametrize("damage", ["length", "content", "repeated", "dropped", "reflected"])
@pytest.mark.parametrize("read", [list, lambda channel: channel.arrived() or []])
def test_a_damaged_message_ends_the_connection(damage, read):
    with both_ends() as (client, server):
        first, second = sealed(client, "first"), sealed(client, "second")
        if damage == "repeated":
            client._socket.sendall(first)
            assert next(iter(server)) == "first"
        damaged = {
            "length": bytes([first[0] ^ 1]) + first[1:] + second,
            "content": first[:-20] + bytes([first[-20] ^ 1]) + first[-19:] + second,
            "repeated": first + second,
            "dropped": second,
            "reflected": sealed(server, "first"),
        }
        client._socket.sendall(damaged[damage])
        select.select([server], [], [])
        assert read(server) == []


def test_choosing_a_network():
    assert network.address_on("lo") == network.address_on("127.0.0.0/8") == "127.0.0.1"
    assert network.address_on("127.0.0.3") == "127.0.0.3"
    with pytest.raises(LaunchError, match=r"no address on 'eth99'; it has lo 127\.0\.0\.1"):
        network.address_on("eth99")
