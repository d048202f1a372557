"""The keys by which a launcher tells ranks that wait in init about a rank that has ended. The library uses the same."""

from colligo._store import Store

_ANY = "colligo/exited"


def announce(store: Store, rank: int, how: str) -> None:
    store.set(f"{_ANY}/{rank}", how)
    store.set(_ANY, "")


def any_announced(store: Store) -> bool:
    return store.wait(_ANY, 0)


def announced(store: Store, rank: int) -> str | None:
    """How `rank` has ended, such as "exited with status 0"; None if it has not."""
    key = f"{_ANY}/{rank}"
    return store.get(key).decode() if store.wait(key, 0) else None
