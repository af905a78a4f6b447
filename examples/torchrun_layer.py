"""One layer over four processes (TP2, PCP2, DCP4), checked against a single device.

torchrun --nproc-per-node 4 examples/torchrun_layer.py [--device npu]
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist

import ascend_sfa as sfa
from ascend_sfa.distributed import TorchCommunicator

SHAPE = sfa.AttentionShape(
    heads=8, latent_dim=512, rope_dim=64, index_heads=8, index_dim=128, topk=64, scale=0.04
)
LIMITS = sfa.Limits(max_tokens=1024, max_requests=1, max_model_len=1024)
PROMPT, TOTAL = 530, 534
# Two prefill chunks, then decodes: (tokens already cached, new tokens).
STEPS = [(0, 400), (400, 130), *((position, 1) for position in range(PROMPT, TOTAL))]


def projections() -> dict[str, torch.Tensor]:
    """What a model's projections and RoPE would give for every token. The same on every rank."""
    generator = torch.Generator().manual_seed(0)
    widths = {
        "q_nope": (SHAPE.heads, SHAPE.latent_dim),
        "q_rope": (SHAPE.heads, SHAPE.rope_dim),
        "kv_latent": (SHAPE.latent_dim,),
        "k_rope": (SHAPE.rope_dim,),
        "index_q": (SHAPE.index_heads, SHAPE.index_dim),
        "index_k": (SHAPE.index_dim,),
        "index_weights": (SHAPE.index_heads,),
    }
    return {
        name: torch.randn(TOTAL, *width, generator=generator).bfloat16() for name, width in widths.items()
    }


def serve(topology: sfa.Topology, rank: int, device: str) -> tuple[torch.Tensor, torch.Tensor, slice]:
    """Runs one rank. Returns its outputs, and the positions and heads that they are for."""
    communicator = TorchCommunicator(topology, timeout=120) if topology.world_size > 1 else None
    layer = sfa.Layer(
        sfa.LayerConfig(topology, SHAPE, torch.bfloat16, LIMITS), rank, communicator, device=device
    )
    planner = sfa.Planner(topology, LIMITS, rank)
    blocks = list(range(LIMITS.max_model_len // topology.block_tokens))
    cache = layer.allocate_cache(len(blocks))
    share = SHAPE.heads // topology.tp
    heads = slice(share * topology.coordinates(rank).tp, share * (topology.coordinates(rank).tp + 1))

    everything, outputs, positions = projections(), [], []
    for computed, scheduled in STEPS:
        # Once a step, on the host. Every rank plans from the same batch.
        planner.split(sfa.Batch([computed], [scheduled], [PROMPT], [blocks]))
        layer.load(planner)
        mine = torch.tensor(planner.metadata().positions[: planner.num_tokens])

        # Once a layer, on the device.
        x = {name: tensor[mine].to(device) for name, tensor in everything.items()}
        out, _topk = layer.forward(x.pop("q_nope")[:, heads], x.pop("q_rope")[:, heads], cache=cache, **x)
        outputs.append(out.float().cpu())
        positions.append(mine)
    return torch.cat(outputs), torch.cat(positions), heads


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "npu"], default="cpu")
    device = parser.parse_args().device
    if device == "npu":
        import torch_npu  # noqa: F401

        torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl" if device == "npu" else "gloo")
    rank = dist.get_rank()

    out, positions, heads = serve(sfa.Topology(tp=2, pcp=2, dcp=4), rank, device)
    alone, _, _ = serve(sfa.Topology(), 0, device)
    error = (out - alone[positions, heads]).abs().max().item()
    print(f"rank {rank}: {len(out)} tokens, at most {error:.4f} from a single device", flush=True)
    dist.destroy_process_group()
    return 0 if error < 0.05 else 1


if __name__ == "__main__":
    sys.exit(main())
