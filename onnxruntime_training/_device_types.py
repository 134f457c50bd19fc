"""The devices that tensors may be on, and autocast's state on each."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from ._errors import DeviceError

DEVICE_TYPES = ("cpu", "cuda")

# For each device type, the type that autocast casts to, or None if autocast is off.
Autocast = tuple[torch.dtype | None, ...]


def autocast_type() -> Autocast:
    return tuple(
        [
            torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None
            for d in DEVICE_TYPES
        ]
    )


@contextlib.contextmanager
def autocast_as(wanted: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, dtype, present in zip(DEVICE_TYPES, wanted, autocast_type(), strict=True):
            if dtype != present:
                stack.enter_context(torch.autocast(device, dtype, dtype is not None))
        yield


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """The GPU that holds some of the tensors, or else the CPU."""
    devices = {t.device for t in tensors if not t.is_cpu}
    if len(devices) > 1:
        raise DeviceError(f"forward reads tensors on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else torch.device("cpu")


def fork_rng(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Restores the CPU's generator and the device's afterwards."""
    return torch.random.fork_rng(devices=[] if device.type == "cpu" else [device])


def rng_state(device: torch.device) -> list[list[int]]:
    on_device = [] if device.type == "cpu" else [torch.cuda.get_rng_state(device)]
    return [state.tolist() for state in (torch.get_rng_state(), *on_device)]
