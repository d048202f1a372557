"""Tensor-parallel inference of a small Llama with transformers' `tp_plan`, beside the same model in one process."""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

rank = os.environ["RANK"]
torch.manual_seed(1)
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
alone = LlamaForCausalLM(config).eval()
alone.save_pretrained(f"llama{rank}")
tokens = torch.randint(config.vocab_size, (2, 7))

parallel = LlamaForCausalLM.from_pretrained(f"llama{rank}", distributed_config=DistributedConfig(tp_plan="auto"))
with torch.no_grad():
    torch.save({"alone": alone(tokens).logits, "parallel": parallel(tokens).logits}, f"logits{rank}.pt")
