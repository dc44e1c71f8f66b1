"""One worker of the demo: a small GPT-2, replicated over dp, with its MLPs split over tp."""

import argparse
import hashlib
import sys

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import meshgate
import meshgate.torch

STEPS = 8


def build_model(dtype: str, activation: str) -> GPT2LMHeadModel:
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=2,
        n_embd=64,
        n_head=4,
        n_positions=32,
        vocab_size=64,
        bos_token_id=0,
        eos_token_id=0,
        activation_function=activation,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    return GPT2LMHeadModel(config).to(getattr(torch, dtype))


class SplitMlp(torch.nn.Module):
    """This rank's share of an MLP's hidden units. The shares' outputs add up to the whole's."""

    def __init__(self, mlp: torch.nn.Module, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, self.activation, self.out_bias = group, mlp.act, mlp.c_proj.bias

        def share(weight: torch.Tensor, dim: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(
                weight.detach().chunk(group.size(), dim)[group.rank()].clone()
            )

        self.up, self.up_bias = share(mlp.c_fc.weight, 1), share(mlp.c_fc.bias, 0)
        self.down = share(mlp.c_proj.weight, 0)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.clone()
        hidden.register_hook(self.summed)  # Every share adds to the gradient of the input.
        part = self.activation(hidden @ self.up + self.up_bias) @ self.down
        return part + (self.summed(part.detach()) - part.detach()) + self.out_bias

    def summed(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone()
        dist.all_reduce(total, group=self.group)
        return total


def train(model: GPT2LMHeadModel, replicas: dist.ProcessGroup) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(replicas.rank())  # Each replica sees other data.
    losses = []
    for _ in range(STEPS):
        tokens = (torch.randint(64, (8, 1), generator=data) + torch.arange(32)) % 64
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=replicas)
            parameter.grad /= replicas.size()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--activation", default="gelu_new")
    args = parser.parse_args()
    model = build_model(args.dtype, args.activation)

    # The coordinator's address and this worker's name come from MESHGATE_* variables.
    with meshgate.join(job="gpt2", topology={"dp": 2, "tp": 2}, model=model) as worker:
        tp_id = worker.group("tp").unique_id().hex()
        print(f"rank {worker.rank} at {worker.coordinates}, tp group ID {tp_id[:8]}...")
        mesh = meshgate.torch.init_device_mesh(worker, "cpu")
        for block in model.transformer.h:
            block.mlp = SplitMlp(block.mlp, mesh.get_group("tp"))
        losses = train(model, mesh.get_group("dp"))

        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]
        shard = worker.coordinates["tp"]
        print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}; weights of shard {shard}: {digest}")
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except meshgate.MeshgateError as error:
        sys.exit(f"{type(error).__name__}: {error}")
