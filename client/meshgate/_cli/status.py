"""`meshgate status`."""

import click
import grpc
from google.protobuf.json_format import MessageToJson

from meshgate._channel import Endpoint, exception_from
from meshgate._wire import text_of
from meshgate.v1 import ops_pb2, ops_pb2_grpc


@click.command()
@click.argument("job")
@click.option("--coordinator", metavar="HOST:PORT")
@click.option("--json", "as_json", is_flag=True)
def status(job: str, coordinator: str | None, as_json: bool) -> None:
    """Show a job, and what it is waiting for."""
    endpoint = Endpoint.read(coordinator)
    with endpoint.channel(address := endpoint.addresses[0]) as channel:
        try:
            reply = ops_pb2_grpc.OpsServiceStub(channel).GetJob(ops_pb2.GetJobRequest(job=job), 10)
            reply = reply.status
        except grpc.RpcError as error:
            raise exception_from(error, address) from None
    if as_json:
        click.echo(MessageToJson(reply, preserving_proto_field_name=True))
    else:
        click.echo("\n".join([reply.reason, *map(text_of, reply.refusals)]))
