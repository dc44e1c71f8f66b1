"""Data-parallel training that survives the loss of a worker. run.sh shows it doing so."""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

import meshgate
import meshgate.torch

STEPS = 30
CHECKPOINT_EVERY = 5
ATTEMPTS = 5


def train(
    worker: meshgate.Worker,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    args: argparse.Namespace,
) -> float:
    """Runs from the last checkpoint to the end, and returns the last loss."""
    if worker.rank == 0 and not args.checkpoint.exists():
        save(args.checkpoint, 0, model, optimizer)
    worker.barrier("checkpoint is there")
    meshgate.torch.init_process_group(worker, "gloo", timeout=60)
    state = torch.load(args.checkpoint)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    place = f"rank {worker.rank} of generation {worker.generation}"
    print(f"{worker.name} is {place}, from step {state['step']}")

    for step in range(state["step"], STEPS):
        worker.check()
        worker.progress(step)
        if step == args.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        # The data follows the step and the rank, so whoever takes a rank sees the same batches.
        seed = step * worker.world_size + worker.rank
        inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(seed))
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        for tensor in (loss.detach(), *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(tensor)
            tensor /= worker.world_size
        optimizer.step()
        if worker.rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0 and step + 1 < STEPS:
            save(args.checkpoint, step + 1, model, optimizer)
    # Nobody finishes while a failure could still call for a new generation.
    worker.barrier("trained")
    return loss.item()


def save(path: Path, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, draft := path.with_suffix(".draft"))
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a file that every worker can read")
    parser.add_argument("--die-at", type=int, metavar="STEP")
    args = parser.parse_args()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    # Before there is a process group: the first optimizer imports modules that would keep it alive.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    with meshgate.join(topology={"dp": 3}, model=model, grace=1) as worker:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                loss = train(worker, model, optimizer, args)
                break
            except (RuntimeError, meshgate.GenerationEndedError) as error:
                if attempt == ATTEMPTS:  # gloo raises RuntimeError, but so does a bug.
                    raise
                print(f"{worker.name} will rejoin: {error}")
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()  # Frees the peers that still wait for this rank.
            worker.rejoin()
        if worker.rank == 0:
            print(f"final loss {loss!r}")


if __name__ == "__main__":
    main()
