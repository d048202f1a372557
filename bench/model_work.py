"""GPT-2 through transformers, spread over the ranks of a process group in three ways."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import colligo.torch

MODEL = "distilbert/distilgpt2"
TRAINING_TOKENS = 128  # For each rank and step.
PROMPT = "The fastest way to move numbers between two processes is"
NEW_TOKENS = 32

Step = Callable[[], object]


def pretrained() -> Any:
    """Without dropout, so that the backends' losses can be compared."""
    return AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)


def training(model: nn.Module, group: dist.ProcessGroup, share_buckets: bool) -> Step:
    """Each rank learns its own random tokens. A step returns the loss."""
    if share_buckets:
        colligo.torch.share_buckets(model)
    batch = torch.randint(50_000, (1, TRAINING_TOKENS), generator=torch.Generator().manual_seed(group.rank()))
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def ddp(group: dist.ProcessGroup, share_buckets: bool) -> Step:
    model = nn.parallel.DistributedDataParallel(pretrained(), process_group=group, gradient_as_bucket_view=True)
    if dist.get_backend(group) == "fake":  # Its futures hold no tensor, which DDP needs.
        model.register_comm_hook(None, noop_hook)
    return training(model, group, share_buckets)


def fsdp2(group: dist.ProcessGroup, share_buckets: bool) -> Step:
    model, mesh = pretrained(), DeviceMesh.from_group(group, "cpu")
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    return training(model, group, share_buckets)


class Shards:
    """Cuts layers down to this rank's part, as Megatron-LM does. GPT-2 keeps a weight as inputs by outputs."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def mine(self, whole: torch.Tensor, dim: int, sections: int = 1) -> nn.Parameter:
        parts = [each.chunk(self.group.size(), dim)[self.group.rank()] for each in whole.chunk(sections, dim)]
        return nn.Parameter(torch.cat(parts, dim))

    def split_outputs(self, layer: Any, sections: int = 1) -> None:
        layer.weight, layer.bias = self.mine(layer.weight, 1, sections), self.mine(layer.bias, 0, sections)
        layer.nf = len(layer.bias)

    def split_inputs(self, layer: Any) -> None:
        """The ranks' outputs are summed, so only one of them keeps the bias."""
        layer.weight = self.mine(layer.weight, 0)
        layer.bias = nn.Parameter(layer.bias * (self.group.rank() == 0))
        layer.register_forward_hook(lambda _layer, _inputs, output: dist.all_reduce(output, group=self.group))

    def split_vocabulary(self, head: Any) -> None:
        """For one position of one sequence."""
        words = len(head.weight)
        head.weight = self.mine(nn.functional.pad(head.weight, (0, 0, 0, -words % self.group.size())), 0)

        def gather(_layer: nn.Module, _inputs: object, mine: torch.Tensor) -> torch.Tensor:
            logits = mine.new_empty(mine.numel() * self.group.size())
            dist.all_gather_into_tensor(logits, mine.flatten(), group=self.group)
            return logits[:words].view(1, 1, words)

        head.register_forward_hook(gather)


def greedy(model: Any) -> Step:
    """A step reads the prompt, and returns the tokens that follow it."""
    prompt = torch.tensor([AutoTokenizer.from_pretrained(MODEL)(PROMPT).input_ids])

    @torch.no_grad()
    def step() -> list[int]:
        tokens, last, cache = [], prompt, None
        for _ in range(NEW_TOKENS):
            output = model(last, past_key_values=cache, use_cache=True, logits_to_keep=1)
            last, cache = output.logits.argmax(-1), output.past_key_values
            tokens.append(int(last))
        return tokens

    return step


def decode(group: dist.ProcessGroup, share_buckets: bool) -> Step:
    model, shards = pretrained(), Shards(group)
    for block in model.transformer.h:
        shards.split_outputs(block.attn.c_attn, sections=3)  # Queries, keys and values.
        block.attn.split_size //= group.size()
        block.attn.num_heads //= group.size()
        shards.split_inputs(block.attn.c_proj)
        shards.split_outputs(block.mlp.c_fc)
        shards.split_inputs(block.mlp.c_proj)
    shards.split_vocabulary(model.lm_head)
    return greedy(model)
