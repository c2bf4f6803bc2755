"""`tfos submit --compat` ships this file, so that its name imports the modules of `compat`."""

from tfos_app import compat as _compat

__all__ = _compat.__all__
__path__ = _compat.__path__
__version__ = "2.2.5"
