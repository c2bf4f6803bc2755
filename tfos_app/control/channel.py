"""A socket that carries pickled messages, once both ends have proved that they know the secret."""

import contextlib
import hmac
import pickle
import queue
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

HANDSHAKE_TIMEOUT_S = 20
_NONCE_BYTES = 32
_PROOF_BYTES = 32
_LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Secret:
    key: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def proof(self, side: bytes, nonces: bytes) -> bytes:
        return hmac.digest(self.key, side + nonces, "sha256")


class WrongSecret(ConnectionRefusedError):
    """The other end speaks this protocol, and failed the handshake or hung up on ours."""


class Channel:
    """Made by `connect` and `serve` alone, so that nothing is unpickled before the handshake."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._sending = threading.Lock()

    @property
    def local_address(self) -> str:
        return str(self._socket.getsockname()[0])

    def set_timeout(self, seconds: float) -> None:
        """From now on, a peer that is silent or takes nothing for that long counts as gone."""
        self._socket.settimeout(seconds)

    def send(self, message: object) -> None:
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self._socket.sendall(_LENGTH.pack(len(payload)) + payload)

    def try_send(self, message: object) -> None:
        """For senders that learn of a broken channel from their receiving side."""
        with contextlib.suppress(OSError):
            self.send(message)

    def __iter__(self) -> Iterator[Any]:
        """The messages, until either end closes the channel."""
        while True:
            try:
                (length,) = _LENGTH.unpack(_read(self._socket, _LENGTH.size))
                payload = _read(self._socket, length)
            except OSError:
                return
            yield pickle.loads(payload)

    def close(self) -> None:
        # Only a shutdown wakes the threads that are blocked on the socket.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Outbox:
    """Sends from a thread of its own, so that a frozen peer never blocks the sender."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting: queue.SimpleQueue[object] = queue.SimpleQueue()
        threading.Thread(target=self._drain, daemon=True, name="tfos-outbox").start()

    def post(self, message: object) -> None:
        self._waiting.put(message)

    def close(self) -> None:
        self._waiting.put(None)
        self._channel.close()

    def _drain(self) -> None:
        while (message := self._waiting.get()) is not None:
            self._channel.try_send(message)


def connect(address: tuple[str, int], secret: Secret, timeout_s: float) -> Channel:
    connection = socket.create_connection(address, timeout_s)
    try:
        ours = secrets.token_bytes(_NONCE_BYTES)
        nonces = bytes(_read(connection, _NONCE_BYTES)) + ours
        connection.sendall(ours + secret.proof(b"client", nonces))
        _expect(connection, secret.proof(b"server", nonces))
    except OSError:
        connection.close()
        raise
    return Channel(connection)


@contextlib.contextmanager
def serve(
    listener: socket.socket, secret: Secret, handle: Callable[[Channel], None]
) -> Iterator[None]:
    """Calls `handle`, in a thread, for each client that passes the handshake."""

    def admit(connection: socket.socket) -> None:
        try:
            _challenge(connection, secret)
        except OSError:
            connection.close()
        else:
            handle(Channel(connection))

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=admit, args=(listener.accept()[0],), daemon=True).start()

    listener.listen(socket.SOMAXCONN)
    threading.Thread(target=accept, daemon=True, name="tfos-accept").start()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
        listener.close()


def _challenge(connection: socket.socket, secret: Secret) -> None:
    connection.settimeout(HANDSHAKE_TIMEOUT_S)
    ours = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(ours)
    nonces = ours + _read(connection, _NONCE_BYTES)
    _expect(connection, secret.proof(b"client", nonces))
    connection.sendall(secret.proof(b"server", nonces))


def _expect(connection: socket.socket, proof: bytes) -> None:
    with contextlib.suppress(ConnectionResetError):
        if hmac.compare_digest(_read(connection, _PROOF_BYTES), proof):
            return
    raise WrongSecret("the other end does not know this run's secret")


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    missing = memoryview(data)
    while missing:
        received = connection.recv_into(missing)
        if not received:
            raise ConnectionResetError("the other end closed the connection")
        missing = missing[received:]
    return data
