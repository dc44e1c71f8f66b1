"""The ops service."""

from __future__ import annotations

from meshgate._wire import encode_settings
from meshgate.v1 import ops_pb2 as pb
from meshgate.v1 import ops_pb2_grpc
from meshgate_coordinator.core import forming
from meshgate_coordinator.core.problems import RejectedError
from meshgate_coordinator.rpc import encode
from meshgate_coordinator.rpc.services import Context, Stage


class OpsService(ops_pb2_grpc.OpsServiceServicer):
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.GetJobResponse:
        try:
            engine = self._stage.require_engine()
            job = engine.registry.job(request.job, engine.now())
        except RejectedError as rejected:
            await encode.abort(context, rejected.problem)
        refusals = list(job.roster.refusals.values())
        status = pb.JobStatus(
            job=job.name,
            spec=encode_settings({**job.charter.run_settings, **job.charter.settings}),
            state=f"JOB_STATE_{job.state.upper()}",
            generation=job.last_generation,
            reason=forming.reason(job),
            refusals=[encode.error(await engine.models.spell_out(one)) for one in refusals],
        )
        return pb.GetJobResponse(status=status)
