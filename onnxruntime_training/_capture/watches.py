"""Watches on mutable Python state. Each can report how its target changed, and restore it."""

import collections
import functools
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from .. import _C

MISSING = object()


class Watch:
    path: str
    identity: object = None  # Equal for two watches of the same target.
    owner: object = None  # The object whose attributes these are.
    probe: Callable[[], object] | None = None  # Returns the same object while nothing changes.

    def describe(self, key: object) -> str:
        return f"{self.path}.{key}" if isinstance(key, str) else self.path

    def views(self) -> list[Collection[Any]]:
        """Live collections that keep the same items while nothing changes."""
        return []

    def changes(self) -> Iterable[tuple[object, object]]:
        """The (key, new value) of each change. The key is None for a change to the whole target."""
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError


class ContainerWatch(Watch):
    """A dict, list, set or deque."""

    def __init__(self, container: Any, path: str, owner: object = None) -> None:
        self.container = container
        self.identity = id(container)
        self.path = path
        self.owner = owner
        self._saved: Any = self._contents()

    def _contents(self) -> Any:
        container = self.container
        if type(container) is dict:
            return container.copy()
        if isinstance(container, dict):
            return dict(plain_type(container).items(container))
        return list(container)

    def contents(self, except_for: Collection[object]) -> Any:
        """A copy of the current contents, with the saved values for the keys in `except_for`."""
        now = self._contents()
        if not isinstance(now, dict):
            return now
        pairs = ((k, self._saved.get(k, MISSING) if k in except_for else v) for k, v in now.items())
        return {key: value for key, value in pairs if value is not MISSING}

    def views(self) -> list[Collection[Any]]:
        container = self.container
        if not isinstance(container, dict) or type(container) is dict:
            return [container]
        base = plain_type(container)
        if type(container) is base and not container:  # Mostly, a table of hooks.
            return [container]
        return [base.values(container), base.keys(container)]

    def changes(self) -> Iterable[tuple[object, object]]:
        now, then = self._contents(), self._saved
        if isinstance(now, dict):
            if len(now) == len(then) and all(map(operator.is_, _flat(now), _flat(then))):
                return ()
            pairs = ((key, now.get(key, MISSING)) for key in then | now)
            return [(key, new) for key, new in pairs if not _same(new, then.get(key, MISSING))]
        is_same = len(now) == len(then) and all(map(_same, now, then))
        return [] if is_same else [(None, now)]

    def restore(self) -> None:
        self.fill(self._saved)

    def fill(self, contents: Any) -> None:
        container = self.container
        if isinstance(container, dict):
            plain_type(container).clear(container)
            for key, value in contents.items():
                plain_type(container).__setitem__(container, key, value)
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(contents)


class _ValueWatch(Watch):
    probe: Callable[[], object]
    name: str | None = None
    value: object

    def changes(self) -> Iterable[tuple[object, object]]:
        return [] if _same(self.probe(), self.value) else [(self.name, self.probe())]


class EntryWatch(_ValueWatch):
    """One name. It is read from `entries` if given, and restored through `owner` if given."""

    name: str

    def __init__(self, owner: object, entries: Any, name: str, path: str) -> None:
        self.owner = owner
        self.path = path
        self.name = name
        self.identity = (id(entries if owner is None else owner), name)
        self._entries = entries
        read = functools.partial(getattr, owner) if entries is None else entries.get
        self.probe = functools.partial(read, name, MISSING)
        self.value = self.probe()

    def restore(self) -> None:
        if self.owner is None:
            self._entries[self.name] = self.value
        elif self.value is MISSING:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.value)


class CellWatch(_ValueWatch):
    """A variable of a closure."""

    def __init__(self, cell: types.CellType, name: str) -> None:
        self.path = name
        self.identity = id(cell)
        self._cell = cell
        self.probe = functools.partial(cell_contents, cell)
        self.value = self.probe()

    def restore(self) -> None:
        if self.value is MISSING:
            del self._cell.cell_contents
        else:
            self._cell.cell_contents = self.value


class ContentsWatch(_ValueWatch):
    """The elements of a NumPy or Python array. No view is kept, as that would block resizing."""

    def __init__(self, array: Any, path: str) -> None:
        self.path = path
        self.identity = id(array)
        self._array = array
        self._saved = np.array(array)
        self.contents = self._read()
        self.probe = lambda: self._read() == self.contents
        self.value = True

    def _read(self) -> object:
        elements = np.asarray(self._array)
        return elements.shape, elements.dtype, elements.tobytes()

    def restore(self) -> None:
        if hasattr(self._array, "extend"):
            del self._array[:]
            self._array.extend(self._saved.tolist())
        else:
            np.asarray(self._array)[...] = self._saved


class ReadOnlyWatch(_ValueWatch):
    """Whatever `read` returns."""

    def __init__(self, read: Callable[[], object], path: str) -> None:
        self.path = path
        self.identity = self
        self.probe = read
        self.value = read()

    def restore(self) -> None:
        pass


class NewNamesWatch(Watch):
    """The names that a class, a function or a Python module gains."""

    def __init__(self, owner: object, entries: Any, path: str) -> None:
        self.owner = owner
        self.path = path
        self.identity = id(entries if owner is None else owner)
        self._entries = entries
        self._names = set(entries)
        self.probe = lambda: len(entries) == len(self._names)

    def changes(self) -> Iterable[tuple[object, object]]:
        # Ignore the names that imports and the warnings module add by themselves.
        return [
            (name, value)
            for name, value in list(self._entries.items())
            if name not in self._names
            and not name.startswith("__")
            and not callable(value)
            and not isinstance(value, types.ModuleType)
        ]

    def restore(self) -> None:
        for name, _ in self.changes():
            if self.owner is None:
                del self._entries[name]
            else:
                delattr(self.owner, str(name))


def plain_type(mapping: dict[Any, Any]) -> Any:
    """The built-in type whose methods reach a dict's entries, whatever its class overrides."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _flat(mapping: dict[Any, Any]) -> Iterable[object]:
    return itertools.chain(mapping, mapping.values())


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))


class Sentinel:
    """A fast check that nothing watched has changed. It may report a change where there is none."""

    def __init__(self, watches: list[Watch]) -> None:
        self._views = [view for watch in watches for view in watch.views()]
        self._items = list(map(_C.items_of, self._views))
        self._probes = [watch.probe for watch in watches if watch.probe]
        self._answers = list(map(operator.call, self._probes))

    def is_quiet(self) -> bool:
        return _C.have_items(self._views, self._items) and all(
            map(operator.is_, map(operator.call, self._probes), self._answers)
        )
