"""Keeps a lazy or streaming prediction on the model that is stored now."""

import io
import logging
import socket
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tfos_app import storage
from tfos_app.errors import SpecError, TfosError
from tfos_app.inference.scoring import Scorer
from tfos_app.runs.model_file import read_preprocess
from tfos_app.runs.stored_model import StoredModel

_logger = logging.getLogger("tfos_app")


@dataclass(frozen=True)
class Origin:
    """Where the driver read a model."""

    uri: str
    seen: StoredModel
    brings_preprocess: bool
    host: str = field(default_factory=socket.gethostname)

    def newest(self, scorer: Scorer) -> Scorer:
        """In a task. `scorer` holds the driver's copy, for where the store cannot be read."""
        # On another host, a local path is not known to be the same file.
        if storage.is_local(self.uri) and socket.gethostname() != self.host:
            return scorer
        try:
            if (stored := StoredModel.find(self.uri)) == self.seen:
                _last_good.pop(self, None)
            else:
                _last_good[self] = _updated(self, stored, scorer)
        except (TfosError, FileNotFoundError) as error:
            # It may be half written.
            _logger.warning("Keeping the model that was read from %s before: %s", self.uri, error)
        return self._with(scorer, _last_good[self]) if self in _last_good else scorer

    def _with(self, scorer: Scorer, file: bytes) -> Scorer:
        scorer = replace(scorer, packed=scorer.packed.with_file(file))
        if self.brings_preprocess:
            return replace(scorer, preprocess=read_preprocess(io.BytesIO(file)))
        return scorer


_last_good: dict[Origin, bytes] = {}


def _updated(origin: Origin, stored: StoredModel, scorer: Scorer) -> bytes:
    file = _read_once(stored)
    if StoredModel.find(origin.uri) != stored:
        raise SpecError("it changed while it was read")
    origin._with(scorer, file).packed.shared()
    return file


@lru_cache(maxsize=2)
def _read_once(stored: StoredModel) -> bytes:
    return stored.read()
