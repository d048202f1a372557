"""Data-parallel training with transformers' Trainer."""

import regression
import torch
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=regression.SAMPLES // 2,
    max_steps=regression.STEPS,
    optim="sgd",
    learning_rate=regression.RATE,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_strategy="no",
    report_to="none",
)
model = regression.Model()
Trainer(model, arguments, train_dataset=regression.dataset()).train()
torch.save(regression.weights(model), f"weights{arguments.process_index}.pt")
