"""A job's life: members come and go, and generations form and end.

    forming --(enough members, one model)--> running --(a rank finishes)--> finishing --> finished
       ^                                        |                               |
       +--------(any change of members)---------+                               +--> failed

Events only change who is here. `advance`, which the registry calls once for a whole batch of them,
is the one place where time takes effect and where generations form.
"""

from __future__ import annotations

from dataclasses import replace
from hashlib import sha256

from meshgate._jobspec import JobSpec, Stated
from meshgate._names import counted
from meshgate._wire import decode_settings, encode_settings, encode_topology
from meshgate.v1 import job_pb2
from meshgate_coordinator.core import door, records
from meshgate_coordinator.core.charter import Charter
from meshgate_coordinator.core.effects import Context, Ledger
from meshgate_coordinator.core.forming import HoldUp, hold_up
from meshgate_coordinator.core.gate import Gate, Judge
from meshgate_coordinator.core.generation import Generation
from meshgate_coordinator.core.history import History
from meshgate_coordinator.core.messages import Dismissal, GenerationEnd, Hello, Link
from meshgate_coordinator.core.problems import Cause, Diff, Kind, Problem, RejectedError
from meshgate_coordinator.core.roster import Member, Roster
from meshgate_coordinator.core.seating import Grid

# After a restart, members count as live while they notice and reconnect.
RECONNECT_SECONDS = 15.0
RECONNECT_SECONDS_PER_MEMBER = 0.005

_CRASHES = (Cause.FAILED, Cause.LOST, Cause.REPLACED)
_OUTCOMES = {Kind.FINISHED: "finished", Kind.JOB_FAILED: "failed"}


class Job:
    def __init__(
        self, context: Context, ledger: Ledger, charter: Charter, last_generation: int
    ) -> None:
        self.context = context
        self.ledger = ledger
        self.name = ledger.job
        self.history = History(context, ledger)
        self.roster = Roster(context, ledger)
        self.gate = Gate(ledger, self.roster)
        self.created_at = context.now
        self.last_generation = last_generation
        self.generation: Generation | None = None
        """The latest one, ended or not, for as long as its seats mean anything."""
        self.idle_since: float | None = context.now
        """None while the job has members, or may have some that have yet to reconnect."""
        self.head_start_ends = 0.0
        self.could_form_since: float | None = None
        self.seats_to_regain = 0
        self.turnover = 0
        """Goes up whenever a joiner that had to wait might now get another answer."""
        self._reconnects_end = 0.0
        self._set_charter(charter)

    @classmethod
    def restore(cls, context: Context, ledger: Ledger) -> Job:
        saved = ledger.table(records.JobRecord)[""]
        settings, run_settings = (
            decode_settings(job_pb2.JobSpec.FromString(data))
            for data in (saved.settings, saved.run_settings)
        )
        charter = Charter(ledger.job, settings, run_settings, saved.creator)
        job = cls(context, ledger, charter, saved.last_generation)
        job.created_at, job.idle_since = saved.created_at, saved.idle_since
        if saved.idle_since is None:
            wait = RECONNECT_SECONDS + RECONNECT_SECONDS_PER_MEMBER * job.grid.most_seats
            job._reconnects_end = context.now + max(wait, job.spec.grace)
        if record := ledger.get(records.GenerationRecord):
            job._restore_generation(record)
        return job

    @property
    def spec(self) -> JobSpec:
        return self.charter.spec

    @property
    def running(self) -> Generation | None:
        return self.generation if self.generation and not self.generation.end else None

    @property
    def state(self) -> str:
        if self.running:
            return "finishing" if self.running.mesh.finished else "running"
        if self.idle_since is None:
            return "forming"
        return self._outcome or "idle"

    @property
    def _outcome(self) -> str | None:
        end = self.generation and self.generation.end
        return _OUTCOMES.get(end.kind) if end else None

    # Members coming and going.

    def hello(self, link: Link, hello: Hello) -> Member | None:
        """Returns the member, unless it was dismissed. Raises NotYetError."""
        if problem := self.roster.retired(link.incarnation):
            self.context.send(link, Dismissal(problem))
            return None
        if member := self.roster.find(link.incarnation):
            self._resume(member, link, hello)
            return member
        if hello.generation:
            self.context.send(link, Dismissal(forgotten(hello)))
            return None

        self._notice_if_idle()
        member = Member(hello.profile, link)
        try:
            self.change_charter(door.screen(self, hello))
        except RejectedError as rejected:
            self.refuse(member, rejected.problem)
            return None
        if old := self.roster.members.get(member.name):
            why = f"{member.name} was replaced by a newer process of that name"
            self.remove(old, door.fenced(self.name, member.name), Cause.REPLACED, why)
            if problem := door.set_aside(self, member.name):
                self.refuse(member, problem)
                return None
        self.idle_since = None
        self.roster.add(member)
        self.turnover += len(self.roster.members) - len(self.roster.away) == 1
        return member

    def disconnected(self, member: Member) -> None:
        member.link, member.dropped_at = None, self.context.now
        member.lost_at = self.context.now + self.spec.grace
        self.roster.update(member)
        if self.running:
            self.running.waits.cancel_all(member)

    def remove(
        self, member: Member, dismissal: Problem, cause: Cause | None = None, why: str = ""
    ) -> None:
        """Retires the member. With a cause, that ends its generation."""
        self.roster.retire(member, dismissal)
        self.turnover += 1
        if cause and member.seat is not None:
            self.end(cause, why, member.name, dismissal.diff)

    def refuse(self, member: Member, problem: Problem) -> None:
        problem = replace(problem, member=member.name)
        self.roster.note_refusal(problem)
        self.history.note("refused", problem)
        self.remove(member, problem, Cause.REFUSED, problem.message)

    def _resume(self, member: Member, link: Link, hello: Hello) -> None:
        self.turnover += member.link is None
        member.link, member.dropped_at = link, None
        if self.running and member.seat is not None:
            self.running.waits.cancel_all(member)
            if not (hello.rejoin and hello.generation == self.running.number):
                self.roster.update(member)
                self.running.tell(member)
                return
            self.end_on_report(Cause.REJOINED, f"{member.name} asked for a new one", member.name)
            if member.link is None:
                return
        member.wants_seat = hello.rejoin or not hello.generation
        self.roster.update(member)
        if not member.wants_seat:
            self.context.send(link, GenerationEnd(hello.generation, self.end_of(hello.generation)))

    # Generations.

    def end(
        self,
        cause: Cause,
        why: str,
        culprit: str = "",
        diff: Diff | None = None,
        exit_code: int | None = None,
    ) -> None:
        """Ends the running generation, if there is one: only the first cause counts."""
        if not (generation := self.running):
            return
        kind, what = (
            Kind.GENERATION_ENDED,
            f'generation {generation.number} of job "{self.name}" ended',
        )
        if cause is Cause.FINISHED:
            kind, what = Kind.FINISHED, f'job "{self.name}" has finished'
        elif generation.mesh.finished:
            kind, what = Kind.JOB_FAILED, f'job "{self.name}" failed after a rank had finished'
        end = Problem(kind, f"{what}: {why}", culprit, cause, diff, exit_code)
        draining = list(self.ledger.table(records.DrainingRecord))
        generation.close(end)
        self.history.ended(generation.number, end)
        self.head_start_ends = self.context.now + self.spec.head_start
        self.seats_to_regain, self.could_form_since = len(generation.mesh.seats), None
        self.turnover += 1

        if kind is not Kind.GENERATION_ENDED:
            for member in list(self.roster.members.values()):
                self.remove(member, end)
            return
        if cause in _CRASHES:
            self.roster.note_failure(culprit, why)
            if culprit in self.roster.members and (problem := door.set_aside(self, culprit)):
                self.refuse(self.roster.members[culprit], problem)
        for name in draining:
            if name in self.roster.members:
                self.evict(self.roster.members[name], Cause.DRAINED)
        for member in generation.mesh.seats:
            self.context.send(member.link, GenerationEnd(generation.number, end))

    def end_on_report(
        self, cause: Cause, why: str, reporter: str, exit_code: int | None = None
    ) -> None:
        """A killed rank's peers fail too, and say so before its grace is out. It gets the blame."""
        dropped = [m for m in self.roster.away.values() if m.seat is not None and m.dropped_at]
        if first := min(dropped, key=lambda m: m.dropped_at or 0.0, default=None):
            ago = self.context.now - (first.dropped_at or 0.0)
            self.end(Cause.LOST, f"{first.name} disconnected; {ago:.1f} s later, {why}", first.name)
        else:
            self.end(cause, why, reporter, exit_code=exit_code)

    def end_of(self, generation: int) -> Problem:
        summary = self.history.summary(generation)
        if summary and summary.end:
            return replace(summary.end, kind=Kind.GENERATION_ENDED)
        message = f'this member is in no running generation {generation} of job "{self.name}"'
        return Problem(Kind.GENERATION_ENDED, message)

    def advance(self) -> None:
        now = self.context.now
        for member in [m for m in self.roster.away.values() if m.lost_at <= now]:
            self._lose(member)
        if self.running:
            self._supervise(self.running)
        if not self.running:
            self._try_to_form()
        self._notice_if_idle()
        self.roster.forget_retired(self.grid.most_seats)

    def forgive(self) -> None:
        """The coordinator was not listening for a while. That time is held against nobody."""
        now = self.context.now
        for member in self.roster.away.values():
            member.lost_at = max(member.lost_at, now + self.spec.grace)
        if self._reconnects_end:
            self._reconnects_end = max(self._reconnects_end, now + self.spec.grace)
        if self.running:
            self.running.progress.forgive()

    def _lose(self, member: Member) -> None:
        if member.seat is None and member.wants_seat:
            self.roster.forget(member)  # It was told nothing, so it may simply say Hello again.
            self.turnover += 1
            return
        why = f"{member.name} was lost: it did not reconnect after the coordinator restarted"
        if member.dropped_at is not None:
            why = (
                f"{member.name} was lost: its connection closed or stopped answering, and it was "
                f"not back within the grace of {self.spec.grace:g} s"
            )
        lost = Problem(Kind.LOST, f'in job "{self.name}", {why}', member.name, Cause.LOST)
        self.history.note("lost", lost)
        self.remove(member, lost, Cause.LOST, why)

    def _supervise(self, generation: Generation) -> None:
        timeout, now = self.spec.stall_timeout, self.context.now
        if timeout and (stuck := generation.progress.stuck(timeout)):
            ranks, why = stuck
            self.end(Cause.STUCK, why, generation.mesh.holder(ranks[0]).name if ranks else "")
            return
        if generation.mesh.finished:
            return
        seats, spares = len(generation.mesh.seats), len(self.roster.candidates)
        draining = self.ledger.table(records.DrainingRecord)
        if draining and seats + spares - len(draining) >= self.grid.fewest_seats:
            self.evict(self.roster.members[next(iter(draining))], Cause.DRAINED)
        elif self.grid.seats_for(seats + spares) <= seats:
            self.could_form_since = None
        elif self.could_form_since is None:
            self.could_form_since = now
        elif now >= self.could_form_since + self.spec.elastic_wait:
            self.end(Cause.RESIZED, f"it grows, as {counted(spares, 'spare')} can join it")

    def _try_to_form(self) -> None:
        waiting_for = hold_up(self)
        if waiting_for is HoldUp.TOO_FEW:
            self.could_form_since = None
        elif self.could_form_since is None:
            self.could_form_since = self.context.now
        if waiting_for:
            return
        for member, problem in self.gate.vote(self._judge):
            self.refuse(member, problem)
        if not hold_up(self):
            self._form()

    def _form(self) -> None:
        last = self.generation.seating if self.generation else None
        seats = self.grid.assign(self.roster.candidates.values(), last)
        self.last_generation = number = self.last_generation + 1
        topology = self.grid.topology(len(seats))
        record = records.GenerationRecord(
            number,
            encode_topology(topology).SerializeToString(),
            sha256(self.context.seed + f"{number} {self.name}".encode()).digest(),
            tuple(member.profile for member in seats),
            self.context.now,
        )
        self.ledger.put(record)
        self.roster.reseat(seats)
        self.could_form_since = None
        self.generation = generation = Generation(
            self.context, self.ledger, self.roster, self._judge, record, seats
        )
        size = f"{counted(topology.world_size, 'rank')} on {counted(len(seats), 'member')}"
        self.history.formed(
            number, str(topology), f"generation {number} formed: {topology}, {size}"
        )
        for warning in generation.warnings:
            self.history.note("warning", warning)
        for member in seats:
            generation.tell(member)

    def _restore_generation(self, record: records.GenerationRecord) -> None:
        now = self.context.now
        seats = [
            Member(replace(p, born=min(p.born, now)), None, seat, False, None, self._reconnects_end)
            for seat, p in enumerate(record.seats)
        ]
        self.generation = generation = Generation(
            self.context, self.ledger, self.roster, self._judge, record, seats
        )
        summary = self.history.summary(record.number)
        generation.end = summary.end if summary else None
        for seat, member in enumerate(seats):
            is_done = generation.mesh.finished.issuperset(generation.mesh.ranks_of(seat))
            if self.idle_since is None and not (
                is_done or self.roster.retired(member.profile.incarnation)
            ):
                self.roster.add(member)
        self.head_start_ends = max(self._reconnects_end, now + self.spec.head_start)
        self.seats_to_regain = len(seats) if self.idle_since is None else 0
        self.lose_minter("the coordinator restarted")

    def lose_minter(self, why: str) -> None:
        ids = self.running and self.running.ids
        if ids and ids.by_coordinator and (communicator := ids.lose_minter()):
            self.end(Cause.MINTER_LOST, f"the ID of {communicator} died unconfirmed, as {why}")

    # The job as a whole.

    def change_charter(self, charter: Charter) -> None:
        old, new = self.spec, charter.spec
        if self.idle_since is not None:
            layout = ("topology", "elastic", "nproc_per_node")
            if self._outcome or any(getattr(old, n) != getattr(new, n) for n in layout):
                self.generation = None
                self.ledger.delete(records.GenerationRecord)
            if not charter.applied and charter.settings != self.charter.settings:
                self.history.note("replaced", f"{charter.creator} brought new settings")
        if charter is not self.charter:
            self._set_charter(charter)

    def apply(self, stated: Stated) -> None:
        self._notice_if_idle()
        if self.idle_since is not None:
            charter = Charter(self.name, stated, {}, "")
        else:
            charter, conflicts = self.charter.retuned(stated)
            if conflicts:
                raise RejectedError(
                    Kind.JOB_CONFLICT,
                    f'job "{self.name}" has members, so these settings cannot change: stop them '
                    "or delete the job first",
                    diff=Diff("job", "applied", tuple(conflicts)),
                )
        if not self.charter.applied or charter.settings != self.charter.settings:
            self.change_charter(charter)
            self.history.note("applied", "an operator applied settings")
            self.turnover += 1

    def evict(self, member: Member, cause: Cause = Cause.EVICTED) -> None:
        why = f"an operator {cause.value} {member.name}"
        problem = Problem(Kind.EVICTED, f'{why} from job "{self.name}"', member.name, cause)
        self.history.note(cause.value, problem)
        self.remove(member, problem, cause, why)

    def drain(self, member: Member) -> None:
        """Evicts the member as soon as the job can do without it."""
        if self.running and member.seat is not None:
            self.ledger.put(records.DrainingRecord(member.name), member.name)
        else:
            self.evict(member, Cause.DRAINED)

    def delete(self, why: str) -> None:
        problem = Problem(Kind.EVICTED, f'job "{self.name}" was deleted: {why}')
        for member in list(self.roster.members.values()):
            self.roster.retire(member, problem)
        if self.running:
            self.running.close(problem)
        self.history.note("deleted", problem)
        self.ledger.clear()

    def save(self) -> None:
        """The ledger ignores a record that has not changed."""
        self.ledger.put(
            records.JobRecord(
                *self._encoded_settings,
                self.charter.creator,
                self.created_at,
                self.last_generation,
                self.idle_since,
            )
        )

    def _set_charter(self, charter: Charter) -> None:
        self.charter = charter
        self.grid = Grid(charter.spec)
        self._judge = Judge(self.context, self.name, charter.spec)
        self._encoded_settings = (
            encode_settings(charter.settings).SerializeToString(),
            encode_settings(charter.run_settings).SerializeToString(),
        )

    def _notice_if_idle(self) -> None:
        if self._reconnects_end <= self.context.now or self._outcome:
            self._reconnects_end = 0.0
        if self.idle_since is None and not (self.roster.members or self._reconnects_end):
            self.idle_since, self.seats_to_regain = self.context.now, 0
            self.ledger.clear(records.ReferenceRecord, records.CohortRecord, records.FailuresRecord)
            self.turnover += 1


def forgotten(hello: Hello) -> Problem:
    name = hello.profile.name
    message = f'the coordinator no longer knows {name} as a member of job "{hello.job}"'
    return Problem(Kind.LOST, message, name, Cause.LOST)
