"""Makes the benchmarks' ZeRO-3 saves: a large one by DeepSpeed, and two of many ranks."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

RANKS = 2


def llama(hidden_size, layers, vocabulary):
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden_size,
        intermediate_size=4 * hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=8,
    )
    return LlamaForCausalLM(config)


def train_rank(rank, folder, meeting):
    """Take one step of a model of 535 million parameters, and save it."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(RANKS)))
    torch.distributed.init_process_group("gloo", f"file://{meeting}", world_size=RANKS, rank=rank)
    import deepspeed

    # It would compile an all-reduce for shared memory.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    torch.manual_seed(0)
    model = llama(1024, 28, 32_000)
    zero = {"stage": 3, "sub_group_size": 50_000_000, "reduce_bucket_size": 50_000_000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    ids = torch.randint(32_000, (1, 8))
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()
    engine.save_checkpoint(folder)


def zero_3(path):
    settings = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__, path], env=os.environ | settings, check=True)


def many_ranks(path):
    """Write Llama 3 8B's 291 names, small, in ZeRO-3's files. So many processes would not fit."""
    ranks = int(path.name.rpartition("-")[2])
    shapes = {name: value.shape for name, value in llama(64, 32, 512).named_parameters()}
    share = sum(-(-shape.numel() // ranks) for shape in shapes.values())
    path.mkdir()
    for rank in range(ranks):
        model = {
            "module": {name: torch.empty(0) for name in shapes},
            "param_shapes": [shapes],
            "dp_world_size": ranks,
        }
        moments = {"exp_avg": torch.randn(share), "exp_avg_sq": torch.rand(share)}
        inner = {"state": {0: {"step": torch.tensor(1.0), **moments}}, "param_groups": [{}]}
        optimizer = {
            "zero_stage": 3,
            "partition_count": ranks,
            "optimizer_state_dict": inner,
            "fp32_flat_groups": [torch.randn(share)],
        }
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model, path / f"{stem}_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, path / f"{stem}_optim_states.pt")


MAKERS = {"zero-3": zero_3, **dict.fromkeys(("ranks-32", "ranks-256"), many_ranks)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (sys.argv[1], Path(scratch) / "ranks")
        torch.multiprocessing.start_processes(train_rank, arguments, RANKS, start_method="fork")
