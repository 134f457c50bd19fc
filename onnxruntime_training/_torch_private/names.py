"""Looks up and patches torch's private names, and notes those that the installed release lacks."""

import pkgutil
import threading
from typing import Any

import torch

LACKING: list[str] = []


def lacks(*paths: str) -> str:
    return f"torch {torch.__version__} lacks {', '.join(paths)}"


def find(path: str, *, is_needed: bool = True) -> Any:
    """Resolves "module:attribute". An absent name gives None if it is not needed.

    An absent name that is needed is noted in `LACKING`. It gives a class that raises when it is
    called, so that the package can still be imported.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        if not is_needed:
            return None
    LACKING.append(name := path.replace(":", ".").rstrip("."))

    class Absent:
        def __init__(self, *_args: object, **_kwargs: object) -> None:
            raise RuntimeError(lacks(name))

    return Absent


class SharedPatch:
    """Attributes that are set on a class or a module while at least one thread needs them."""

    def __init__(self, owner: object, **attributes: object) -> None:
        self._owner = owner
        self._attributes = attributes
        self._replaced: dict[str, object] = {}
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                own = vars(self._owner)
                self._replaced = {name: own[name] for name in self._attributes if name in own}
                for name, value in self._attributes.items():
                    setattr(self._owner, name, value)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for name in self._attributes:
                    if name in self._replaced:
                        setattr(self._owner, name, self._replaced[name])
                    else:
                        delattr(self._owner, name)
