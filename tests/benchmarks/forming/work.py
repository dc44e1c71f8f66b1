"""The work that every contestant does, and the check of what it came back with."""

import secrets

from meshgate import Topology

RANKS_PER_NODE = 8
AXES = ("pp", "dp", "tp")


def topology(nodes):
    pp = 4 if nodes % 4 == 0 else 1
    return Topology.from_mapping({"pp": pp, "dp": nodes // pp, "tp": RANKS_PER_NODE}, order=AXES)


class Groups:
    """Key names for the peers, which leave it to their users to pass IDs through a store."""

    def __init__(self, nodes):
        shape = topology(nodes)
        self._axes = [(axis, shape.stride(axis), shape.dims[axis]) for axis in AXES]

    def keys(self, rank):
        return [f"{axis}/{rank - rank // step % size * step}" for axis, step, size in self._axes]

    def made_by(self, ranks):
        """New IDs for the groups that these ranks lead."""
        keys = [key for rank in ranks for key in self.keys(rank) if key.endswith(f"/{rank}")]
        return {key: secrets.token_bytes(128) for key in keys}

    def needed_by(self, ranks):
        return list(dict.fromkeys(key for rank in ranks for key in self.keys(rank)))

    def outcome(self, ranks, ids):
        return [(rank, [ids[key] for key in self.keys(rank)]) for rank in ranks]


def ranks_of(node):
    return range(node * RANKS_PER_NODE, (node + 1) * RANKS_PER_NODE)


def verify(outcome, nodes, with_ids=True):
    """`outcome` has every rank with the IDs of its three groups, in the order of AXES.

    If there is a fourth, it comes first and is the world's.
    """
    shape, ids_of = topology(nodes), dict(outcome)
    assert sorted(rank for rank, _ in outcome) == list(range(shape.world_size)), "wrong ranks"
    if not with_ids:
        return
    seen, groupings = [], [(axis,) for axis in AXES]
    if len(ids_of[0]) > len(AXES):
        groupings.insert(0, ())
    assert {len(ids) for ids in ids_of.values()} == {len(groupings)}, "an ID is missing"
    for index, axes in enumerate(groupings):
        for group in shape.groups(*axes):
            ids = {ids_of[rank][index] for rank in group}
            assert len(ids) == 1, f"the {axes} group of rank {group[0]} has several IDs"
            seen += ids
    assert len(set(seen)) == len(seen), "two groups share an ID"
    assert {len(id) for id in seen} == {128}, "an ID has the wrong length"
