"""What the coordinator needs of a store: bytes by key, written all or nothing, by one writer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol


class StoreError(Exception):
    """The store cannot be used, and trying again will not help. The message says what to do."""


class StoreUnavailableError(Exception):
    """The write may or may not have happened. It is safe to make again."""


class DeposedError(Exception):
    """Another coordinator may be the writer now. Nothing more can be written until `acquire`."""


class Store(Protocol):
    has_turns: bool
    """Whether members may have to find this coordinator among several."""

    async def acquire(self, *, wait: bool = True) -> dict[str, bytes]:
        """Becomes the one writer, and reads everything. Raises StoreError.

        With `wait`, a store that has turns waits for its own, and through any outage.
        """

    async def write(self, changes: Mapping[str, bytes | None]) -> None:
        """Returns once all the changes would survive a crash. None deletes. One at a time.

        With no changes, it makes sure that this is still the writer. A write that failed or was
        cancelled may yet happen, whole, but never after a later one.
        """

    def trouble(self) -> str | None:
        """Why the store is known not to work just now, if it can tell without a write."""

    async def deposed(self) -> None:
        """Returns when this coordinator has ceased to be the writer."""

    async def close(self) -> None:
        """Lets another coordinator take over."""
