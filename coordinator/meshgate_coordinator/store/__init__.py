"""Where records are kept. A new store is one module here and one line in `_STORES`."""

from __future__ import annotations

import importlib

from meshgate_coordinator.store.base import Store, StoreError

_STORES = {"sqlite": "sqlite"}


def open_store(url: str) -> Store:
    """Does no I/O: that starts with `Store.acquire`."""
    scheme, colon, location = url.partition(":")
    if not (colon and location) or scheme not in _STORES:
        raise StoreError(f"a store is sqlite:PATH, not {url!r}")
    store: Store = importlib.import_module(f"{__name__}.{_STORES[scheme]}").from_location(location)
    return store
