from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

_Capsule: TypeAlias = Any
_Host: TypeAlias = Callable[[int, list[_Capsule]], tuple[object, list[_Capsule]]]

OPSET: int
DOMAIN: str

class UnsupportedError(NotImplementedError): ...
class Sizes: ...

class Environment:
    def gradient_rules(self) -> set[str]: ...
    def differentiate(
        self, model: bytes, wrt: list[str], outputs: list[str] | None, /
    ) -> bytes: ...

class Profile:
    def events(self) -> list[tuple[str, str, float]]: ...

class Program:
    def __init__(self, model: bytes, wrt: list[str], environment: Environment, /) -> None: ...
    def forward(
        self,
        inputs: Sequence[_Capsule],
        host: _Host | None,
        threads: int,
        profile: Profile | None,
        /,
    ) -> tuple[list[Any], Sizes]: ...
    def backward(
        self,
        stage: int,
        gradients: Sequence[_Capsule],
        saved: list[_Capsule],
        contexts: list[Any],
        sizes: Sizes,
        threads: int,
        profile: Profile | None,
        /,
    ) -> list[_Capsule]: ...
    def stages(self) -> list[tuple[list[int], list[int], list[int], list[int]]]: ...
    def link_types(self) -> list[int]: ...
    def nodes_by_provider(self) -> dict[str, int]: ...
    def graphs(self) -> list[bytes]: ...
