"""Who gets which ranks.

Every member holds the same number of consecutive ranks: a seat. Seats form a grid. A column is the
least by which an elastic job can grow, whole replicas made of whole members, and the seats in a row
have the same coordinates on every other axis. A job of fixed size is one column.

Pins are seated first. Survivors then take their old seats or, after a resize, their old rows. The
rest fill what is left, in natural order by name, but keeping domains together.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from meshgate._jobspec import JobSpec
from meshgate._names import natural_key
from meshgate._topology import Topology
from meshgate_coordinator.core.roster import Member

Domain = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Seating:
    """A generation's, as far as the next one cares."""

    seat_of: Mapping[str, int]
    seats: int


class Grid:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self.ranks_per_seat = spec.nproc_per_node or 1
        topology = spec.topology
        if spec.elastic:
            axis, sizes = spec.elastic.axis, spec.elastic_sizes
            self._step = sizes.step
            self._block = sizes.step * topology.stride(axis) // self.ranks_per_seat
            self.rows = self._block * topology.world_size
            self.rows //= topology.dims[axis] * topology.stride(axis)
            self._columns = range(sizes[0] // sizes.step, sizes[-1] // sizes.step + 1)
        else:
            self._block = self.rows = topology.world_size // self.ranks_per_seat
            self._columns = range(1, 2)
        self.fewest_seats = self.rows * self._columns[0]
        self.most_seats = self.rows * self._columns[-1]

    def seats_for(self, members: int) -> int:
        """How many of that many members could be seated, if they are enough."""
        return min(members - members % self.rows, self.most_seats)

    def topology(self, seats: int) -> Topology:
        elastic, topology = self._spec.elastic, self._spec.topology
        return (
            topology.resized(elastic.axis, seats // self.rows * self._step) if elastic else topology
        )

    def assign(self, candidates: Collection[Member], last: Seating | None) -> list[Member]:
        """The next generation's members, by seat. There must be at least `fewest_seats`."""
        ordered = sorted(candidates, key=lambda member: natural_key(member.name))
        old = {
            member: self._locate(last.seat_of[member.name], last.seats // self.rows)
            for member in ordered
            if last and member.name in last.seat_of and member.profile.rank is None
        }
        columns = self._columns_for(len(ordered), [row for row, _ in old.values()])
        seats: list[Member | None] = [None] * (columns * self.rows)

        for member in ordered:
            if member.profile.rank is not None:
                seats[member.profile.rank // self.ranks_per_seat] = member
        displaced = self._seat_survivors(seats, old, columns)
        rest = [member for member in ordered if member not in old and member.profile.rank is None]

        blocks = self._block_sizes(len(seats))
        if not any(seats):
            return _pack([(self._domain(m), [m]) for m in rest], blocks, len(self._spec.domains))
        # Only a job that could not form otherwise gives a survivor another row.
        self._fill(seats, rest + displaced[: max(0, seats.count(None) - len(rest))], blocks)
        return [member for member in seats if member]

    def _locate(self, seat: int, columns: int) -> tuple[int, int]:
        outer, within = divmod(seat, columns * self._block)
        column, slot = divmod(within, self._block)
        return outer * self._block + slot, column

    def _seat(self, row: int, column: int, columns: int) -> int:
        outer, slot = divmod(row, self._block)
        return (outer * columns + column) * self._block + slot

    def _columns_for(self, candidates: int, survivors_rows: list[int]) -> int:
        """The most columns that can be filled with every survivor in its own row."""
        in_row = Counter(survivors_rows)
        newcomers = candidates - len(survivors_rows)
        for columns in range(self.seats_for(candidates) // self.rows, self._columns[0], -1):
            if sum(max(0, columns - in_row[row]) for row in range(self.rows)) <= newcomers:
                return columns
        return self._columns[0]

    def _seat_survivors(
        self, seats: list[Member | None], old: Mapping[Member, tuple[int, int]], columns: int
    ) -> list[Member]:
        """Returns those for whom their row has no room."""
        moving, displaced = [], []
        for member, (row, column) in old.items():
            if column < columns and not seats[seat := self._seat(row, column, columns)]:
                seats[seat] = member
            else:
                moving.append((member, row))
        rows: dict[int, Iterator[int]] = {}
        for member, row in moving:
            if row not in rows:
                rows[row] = iter([self._seat(row, column, columns) for column in range(columns)])
            if (free := next((seat for seat in rows[row] if not seats[seat]), None)) is None:
                displaced.append(member)
            else:
                seats[free] = member
        return displaced

    def _domain(self, member: Member) -> Domain:
        return tuple([member.profile.labels.get(label, "") for label in self._spec.domains])

    def _block_sizes(self, seats: int) -> list[int]:
        """How many consecutive seats the fastest axis spans, the fastest two, and so on."""
        topology, per_seat = self.topology(seats), self.ranks_per_seat
        spans = (topology.stride(axis) * size for axis, size in topology.dims.items())
        return sorted({1, *(span // per_seat for span in spans if span % per_seat == 0)})

    def _fill(self, seats: list[Member | None], rest: list[Member], blocks: list[int]) -> None:
        """Gives each empty seat to the member nearest to the seat's closest neighbour."""
        within: dict[Domain, deque[Member]] = {}
        for member in rest:
            for prefix in _prefixes(self._domain(member)):
                within.setdefault(prefix, deque()).append(member)
        taken: set[Member] = set()

        def nearest(domain: Domain) -> Member:
            for prefix in _prefixes(domain):
                queue = within.get(prefix, deque())
                while queue:
                    if (member := queue.popleft()) not in taken:
                        taken.add(member)
                        return member
            raise AssertionError("too few candidates")

        for seat, holder in enumerate(seats):
            if not holder:
                around = (seats[seat - seat % size + i] for size in blocks for i in range(size))
                seats[seat] = nearest(self._domain(next(filter(None, around))))


def _prefixes(domain: Domain) -> list[Domain]:
    """Narrowest first."""
    return [domain[:depth] for depth in range(len(domain), -1, -1)]


def _pack(
    units: list[tuple[Domain, list[Member]]], blocks: Sequence[int], depth: int
) -> list[Member]:
    """Builds each size of block from the last, within one rack if it can, else one zone, else any.

    A unit's domain is what all its members have in common. What fills no block is a spare.
    """
    for smaller, larger in pairwise(blocks):
        count, built = larger // smaller, []
        for level in range(depth, -1, -1):
            pools: dict[Domain, list[tuple[Domain, list[Member]]]] = {}
            left = []
            for unit in units:
                if len(unit[0]) >= level:
                    pools.setdefault(unit[0][:level], []).append(unit)
                else:
                    left.append(unit)
            units = []
            for domain, pool in pools.items():
                whole = len(pool) - len(pool) % count
                for start in range(0, whole, count):
                    chunk = pool[start : start + count]
                    built.append((domain, [member for _, members in chunk for member in members]))
                units += pool[whole:]
            units += left
        units = built
    return units[0][1]
