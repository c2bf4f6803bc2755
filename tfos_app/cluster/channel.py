"""A socket that carries pickled messages, once both ends have proved that they know the secret.

Each end makes an X25519 key for one connection, and the proofs cover both public keys. The agreed
value and the secret give, by HKDF, an AES-256-GCM key for each direction. A message is a record
that holds its length, and then records of its bytes. The invariants:

- Nothing is unpickled before the handshake, and the secret itself is never sent.
- A record's nonce is its number, so one that is changed, dropped, moved or replayed ends the
  connection.
- Messages arrive whole and in the order of their sending, or not at all.
"""

import contextlib
import hmac
import itertools
import pickle
import secrets
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

PUBLIC_KEY_BYTES = 32
_LENGTH = struct.Struct("!Q")
_RECORD_BYTES = 1 << 20
TAG_BYTES = 16
_NONCE_BYTES = 12
HANDSHAKE_TIMEOUT_S = 20
_ACCEPT_AGAIN_S = 0.1
# In the proofs, so that a release that speaks another protocol fails the handshake.
_PROTOCOL = b"tfos-app channel 2 "
_PROOF_BYTES = 32
_READ_BYTES = 1 << 16


class Encryptor:
    """Its results must be sent in the order of the calls."""

    def __init__(self, key: bytes) -> None:
        self._cipher, self._numbers = AESGCM(key), itertools.count()

    def encrypt(self, message: bytes) -> bytes:
        view = memoryview(message)
        parts = (view[at : at + _RECORD_BYTES] for at in range(0, len(view), _RECORD_BYTES))
        return b"".join(map(self.seal, (memoryview(_LENGTH.pack(len(view))), *parts)))

    def seal(self, data: memoryview) -> bytes:
        """One record."""
        return self._cipher.encrypt(next(self._numbers).to_bytes(_NONCE_BYTES), data, None)


class Decryptor:
    def __init__(self, key: bytes) -> None:
        self._cipher, self._numbers = AESGCM(key), itertools.count()
        self._parts: list[bytes] = []
        self._missing = 0

    @property
    def next_bytes(self) -> int:
        """The size of the next record."""
        return (min(self._missing, _RECORD_BYTES) or _LENGTH.size) + TAG_BYTES

    def decrypt(self, record: bytearray) -> bytes | None:
        """The message, if this record is its last."""
        data = self.open(record)
        if self._missing:
            self._parts.append(data)
            self._missing -= len(data)
        else:
            (self._missing,) = _LENGTH.unpack(data)
        if self._missing:
            return None
        parts, self._parts = self._parts, []
        return b"".join(parts)

    def open(self, record: bytearray | memoryview) -> bytes:
        try:
            return self._cipher.decrypt(next(self._numbers).to_bytes(_NONCE_BYTES), record, None)
        except InvalidTag:
            raise ConnectionAbortedError("a message was changed on its way") from None


class KeyExchange:
    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()

    def ciphers(self, theirs: bytes, secret: bytes) -> tuple[Encryptor, Decryptor]:
        agreed = self._private.exchange(X25519PublicKey.from_public_bytes(theirs))

        def key(sender: bytes, receiver: bytes) -> bytes:
            return HKDF(SHA256(), 32, salt=secret, info=sender + receiver).derive(agreed)

        return Encryptor(key(self.public, theirs)), Decryptor(key(theirs, self.public))


@dataclass(frozen=True)
class Secret:
    key: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)

    def proof(self, side: bytes, public_keys: bytes) -> bytes:
        return hmac.digest(self.key, _PROTOCOL + side + public_keys, "sha256")


class WrongSecret(ConnectionRefusedError):
    """The other end speaks this protocol, and failed the handshake or hung up on ours."""


class Channel:
    """Made by `connect` and `serve` alone, so that nothing is unpickled before the handshake."""

    def __init__(
        self, connection: socket.socket, encryptor: Encryptor, decryptor: Decryptor
    ) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._encryptor, self._decryptor = encryptor, decryptor
        self._sending = threading.Lock()
        self._unread = bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def local_address(self) -> str:
        return str(self._socket.getsockname()[0])

    def set_timeout(self, seconds: float) -> None:
        """From now on, a peer that is silent or takes nothing for that long counts as gone."""
        self._socket.settimeout(seconds)

    def send(self, message: object) -> None:
        payload = _pickled(message)
        with self._sending:
            self._socket.sendall(self._encryptor.encrypt(payload))

    def try_send(self, message: object) -> None:
        """For senders that learn of a broken channel from their receiving side."""
        with contextlib.suppress(OSError):
            self.send(message)

    def __iter__(self) -> Iterator[Any]:
        """The messages, until either end closes the channel."""
        while True:
            try:
                payload = self._decryptor.decrypt(_read(self._socket, self._decryptor.next_bytes))
            except OSError:
                return
            if payload is not None:
                yield pickle.loads(payload)

    def arrived(self) -> list[Any] | None:
        """In place of iterating: the messages that one read completes, or None after the last."""
        try:
            data = self._socket.recv(_READ_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        except OSError:
            return None
        self._unread += data
        whole = []
        while len(self._unread) >= (end := self._decryptor.next_bytes):
            try:
                payload = self._decryptor.decrypt(self._unread[:end])
            except OSError:
                self.hang_up()
                return None
            if payload is not None:
                whole.append(pickle.loads(payload))
            del self._unread[:end]
        return whole if data else None

    def take_over(self) -> tuple[socket.socket, Encryptor, Decryptor]:
        """For a caller that from now on sends and receives records of its own sizes."""
        return self._socket, self._encryptor, self._decryptor

    def hang_up(self) -> None:
        """Ends the connection, and wakes whoever is waiting on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()


class Outbox:
    """The only sender on a channel. A frozen peer never blocks it.

    It has a thread only while the peer is behind: with one for each of hundreds of nodes, most of
    the driver's time would go into their contest for the interpreter.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._socket = channel._socket
        self._backlog: deque[memoryview] = deque()
        self._lock = threading.Lock()

    def post(self, message: object) -> None:
        payload = _pickled(message)
        with self._lock:
            rest = memoryview(self.channel._encryptor.encrypt(payload))
            if self._backlog:
                self._backlog.append(rest)
            elif rest := rest[self._send_what_fits(rest) :]:
                self._backlog.append(rest)
                threading.Thread(target=self._drain, daemon=True, name="tfos-outbox").start()

    def hang_up(self) -> None:
        self.channel.hang_up()

    def _send_what_fits(self, data: memoryview) -> int:
        try:
            return self._socket.send(data, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # the receiving side learns that the channel is broken

    def _drain(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                self._socket.sendall(self._backlog[0])
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return


def connect(address: tuple[str, int], secret: Secret, timeout_s: float) -> Channel:
    connection = socket.create_connection(address, timeout_s)
    try:
        ours, theirs = KeyExchange(), bytes(_read(connection, PUBLIC_KEY_BYTES))
        connection.sendall(ours.public + secret.proof(b"client", theirs + ours.public))
        _expect(connection, secret.proof(b"server", theirs + ours.public))
    except OSError:
        connection.close()
        raise
    return Channel(connection, *ours.ciphers(theirs, secret.key))


@contextlib.contextmanager
def serve(
    listener: socket.socket, secret: Secret, handle: Callable[[Channel], None]
) -> Iterator[None]:
    """Calls `handle`, in a thread, for each client that passes the handshake."""

    def admit(connection: socket.socket) -> None:
        try:
            channel = _challenge(connection, secret)
        except OSError:
            connection.close()
        else:
            handle(channel)

    def accept() -> None:
        while not closed.is_set():
            try:
                threading.Thread(target=admit, args=(listener.accept()[0],), daemon=True).start()
            except OSError:
                closed.wait(_ACCEPT_AGAIN_S)  # descriptors may have run out for a moment

    closed = threading.Event()
    listener.listen(socket.SOMAXCONN)
    threading.Thread(target=accept, daemon=True, name="tfos-accept").start()
    try:
        yield
    finally:
        closed.set()
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
        listener.close()


def _pickled(message: object) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def _challenge(connection: socket.socket, secret: Secret) -> Channel:
    connection.settimeout(HANDSHAKE_TIMEOUT_S)
    ours = KeyExchange()
    connection.sendall(ours.public)
    theirs = bytes(_read(connection, PUBLIC_KEY_BYTES))
    _expect(connection, secret.proof(b"client", ours.public + theirs))
    connection.sendall(secret.proof(b"server", ours.public + theirs))
    return Channel(connection, *ours.ciphers(theirs, secret.key))


def _expect(connection: socket.socket, proof: bytes) -> None:
    with contextlib.suppress(ConnectionResetError):
        if hmac.compare_digest(_read(connection, _PROOF_BYTES), proof):
            return
    raise WrongSecret("the other end lacks this run's secret, or has another release of tfos-app")


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    missing = memoryview(data)
    while missing:
        received = connection.recv_into(missing)
        if not received:
            raise ConnectionResetError("the other end closed the connection")
        missing = missing[received:]
    return data
