"""When a job forms, and the words for why it has not. One function decides both."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING

from meshgate._names import counted, fold_names, fold_numbers, split_number

if TYPE_CHECKING:
    from meshgate_coordinator.core.job import Job


class HoldUp(Enum):
    TOO_FEW = auto()
    SURVIVORS = auto()
    MORE_MAY_COME = auto()


def hold_up(job: Job) -> HoldUp | None:
    """None if a job with no running generation should form one now. Takes constant time."""
    now, count = job.context.now, len(job.roster.candidates)
    if count < job.grid.fewest_seats:
        return HoldUp.TOO_FEW
    if job.roster.awaited and now < job.head_start_ends:
        return HoldUp.SURVIVORS
    is_enough = job.grid.seats_for(count) >= (job.seats_to_regain or job.grid.most_seats)
    if not is_enough and now < (job.could_form_since or now) + job.spec.elastic_wait:
        return HoldUp.MORE_MAY_COME
    return None


def reason(job: Job) -> str:
    """What the job is doing or waiting for. Takes time in proportion to its members."""
    title, roster = f'job "{job.name}"', job.roster
    if generation := job.running:
        mesh = generation.mesh
        text = f"{title} is running generation {generation.number} on {mesh.topology}"
        return _sentences(
            text
            + (f", and {len(mesh.finished)} of its ranks have finished" if mesh.finished else ""),
            ("Disconnected", fold_names(roster.away)),
            ("Spares", fold_names(roster.candidates)),
        )
    if job.idle_since is not None:
        ended = job.generation and job.generation.end
        return f"{title} has no members" + (f"; {ended.message}" if ended else "")

    per_seat, here = job.grid.ranks_per_seat, len(roster.candidates)
    least = "at least " if job.spec.elastic else ""
    text = {
        HoldUp.TOO_FEW: f"has {here * per_seat} of {least}{job.grid.fewest_seats * per_seat} ranks",
        HoldUp.SURVIVORS: f"keeps its survivors' seats for up to {job.spec.head_start:g} s",
        HoldUp.MORE_MAY_COME: f"waits up to {job.spec.elastic_wait:g} s for more members",
        None: "is about to form",
    }[hold_up(job)]
    return _sentences(
        f"{title} {text}",
        ("Here", fold_names(roster.candidates)),
        ("Not yet rejoined", fold_names(n for n, m in roster.awaited.items() if m.link)),
        ("Disconnected", fold_names(roster.away)),
        ("Missing", _missing(job)),
    )


def _missing(job: Job) -> str:
    members, grid = job.roster.members, job.grid
    short = grid.fewest_seats - len(members)
    if short <= 0:
        return ""
    if job.generation:
        return fold_names(m.name for m in job.generation.mesh.seats if m.name not in members)
    if members and len(job.roster.pins) == len(members):
        ranks = range(grid.fewest_seats * grid.ranks_per_seat)
        free = [r for r in ranks if r - r % grid.ranks_per_seat not in job.roster.pins]
        return f"rank{'s' * (len(free) > 1)} {fold_numbers(free)}"
    guess = _gaps(list(members), grid.fewest_seats)
    return f"{fold_names(guess)}, going by the names" if guess else counted(short, "member")


def _gaps(names: list[str], seats: int) -> list[str]:
    """The names that would complete a series numbered from 0 or 1, if these are part of one."""
    parts = [split_number(name) for name in names]
    if len({prefix for prefix, _ in parts}) != 1 or not all(digits for _, digits in parts):
        return []
    numbers = {int(digits) for _, digits in parts}
    series = range(1, seats + 1) if seats in numbers else range(seats)
    if not all(number in series for number in numbers):
        return []
    width = max((len(digits) for _, digits in parts if digits.startswith("0")), default=0)
    return [f"{parts[0][0]}{number:0{width}}" for number in series if number not in numbers]


def _sentences(first: str, *lists: tuple[str, str]) -> str:
    return ". ".join([first, *(f"{label}: {names}" for label, names in lists if names)])
