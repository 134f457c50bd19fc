"""The process's one set of operators, and the providers that run them."""

from collections.abc import Sequence

from . import _C
from ._nvidia import load_from_wheels

ENVIRONMENT = _C.Environment()

_PROVIDERS = ("cuda", "opencl", "cpu")


def with_providers(providers: Sequence[str] | None) -> _C.Environment:
    """The environment that runs these providers on tensors in host memory.

    Raises:
        ValueError: If these are not the names of providers.
        NotImplementedError: Says what this machine lacks for one of them.
    """
    return ENVIRONMENT.on(checked(providers) or [])


def checked(providers: Sequence[str] | None) -> list[str] | None:
    """Checks the names, loads the libraries that they need, and returns the names as a list."""
    if providers is None:
        return None
    if isinstance(providers, str) or not providers or any(p not in _PROVIDERS for p in providers):
        names = ", ".join(map(repr, _PROVIDERS))
        raise ValueError(f"providers must be a list of some of {names}, not {providers!r}")
    if "cuda" in providers:
        load_from_wheels()
    return list(providers)
