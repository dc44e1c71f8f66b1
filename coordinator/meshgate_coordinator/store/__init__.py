"""Where records are kept. A new store is one module here and one line in `_STORES`."""

from __future__ import annotations

import importlib
import re

from meshgate_coordinator.store.base import Store, StoreError

_STORES = {"sqlite": "sqlite:PATH", "etcd": "etcd://HOST:PORT,..."}


def open_store(url: str, holder: str = "a coordinator") -> Store:
    """Does no I/O: that starts with `Store.acquire`. `holder` is shown to those who must wait."""
    scheme, _, location = url.partition(":")
    if not location or scheme not in _STORES:
        raise StoreError(f"a store is {' or '.join(_STORES.values())}, not {shown(url)!r}")
    try:
        module = importlib.import_module(f"{__name__}.{scheme}")
    except ModuleNotFoundError as missing:
        raise StoreError(
            f"{missing.name} is missing; install meshgate with its `{scheme}` extra"
        ) from None
    store: Store = module.from_location(location, holder)
    return store


def shown(url: str) -> str:
    """For messages: without the options, or a password that someone has put in by mistake."""
    return url if url.startswith("sqlite:") else re.sub(r"//.*@", "//", url).partition("?")[0]
