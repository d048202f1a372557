"""Data-parallel training with Lightning, which starts the second process itself."""

import lightning
import regression
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = regression.Model()

    def training_step(self, batch):
        self.log("rank", float(self.global_rank), sync_dist=True)
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return regression.optimizer(self)


module = Module()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=regression.STEPS, logger=False, enable_checkpointing=False
)
trainer.fit(module, regression.loader(2))
assert trainer.callback_metrics["rank"] == 0.5  # Lightning computes a mean in a way that depends on the backend's name.
torch.save(regression.weights(module), f"weights{trainer.global_rank}.pt")
trainer.strategy.barrier()
