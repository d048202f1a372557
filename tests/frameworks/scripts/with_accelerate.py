"""Data-parallel training with accelerate."""

import regression
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = regression.Model()
model, optimizer, loader = accelerator.prepare(
    model, regression.optimizer(model), regression.loader(accelerator.num_processes)
)
for _ in range(regression.STEPS):
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
torch.save(regression.weights(model), f"weights{accelerator.process_index}.pt")
accelerator.end_training()
