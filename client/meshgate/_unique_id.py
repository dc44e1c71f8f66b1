"""A communicator's ID."""

from __future__ import annotations

import re

ID_BYTES = {"random": 128, "nccl": 128, "flagcx": 256}
_SIZES = sorted(set(ID_BYTES.values()))


class UniqueId:
    """Whoever has it can join the communicator, so its repr hides it."""

    __slots__ = ("_value",)

    def __init__(self, value: bytes) -> None:
        self._value = memoryview(value).tobytes()
        if len(self._value) not in _SIZES:
            raise ValueError(f"an ID has 128 bytes, or 256 for FlagCX, not {len(self._value)}")

    @classmethod
    def from_hex(cls, text: str) -> UniqueId:
        """Reads what `hex` wrote, in either case and with any whitespace around it."""
        digits = text.strip()
        if stray := re.search("[^0-9a-fA-F]", digits):
            raise ValueError(f"an ID is all hex digits, but character {stray.start() + 1} is not")
        if len(digits) / 2 not in _SIZES:
            hint = (
                ". It looks like Paddle's form, which drops each byte's leading zero and so cannot "
                "be decoded; print two digits a byte"
            )
            raise ValueError(
                f"an ID has 256 hex digits, or 512 for FlagCX, not {len(digits)}"
                + (hint if _is_unpadded(digits) else "")
            )
        return cls(bytes.fromhex(digits))

    def hex(self) -> str:
        """Lower case, two digits a byte."""
        return self._value.hex()

    def __bytes__(self) -> bytes:
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UniqueId) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __reduce__(self) -> tuple[type[UniqueId], tuple[bytes]]:
        return UniqueId, (self._value,)

    def __repr__(self) -> str:
        return f"<UniqueId of {len(self._value)} bytes>"


def _is_unpadded(digits: str) -> bool:
    # Unpadded, a byte takes one digit or two.
    return any(n <= len(digits) < 2 * n for n in _SIZES)
