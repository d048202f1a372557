"""Training with each stage of DeepSpeed's ZeRO."""

import deepspeed
import regression
import torch

deepspeed.init_distributed()
rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
for stage in (1, 2, 3):
    model = regression.Model()
    config = {
        "train_batch_size": regression.SAMPLES,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=regression.optimizer(model), config=config)
    for _ in range(regression.STEPS):
        engine.backward(engine(**regression.shard(rank, ranks))["loss"])
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        torch.save(regression.weights(model), f"stage{stage}-weights{rank}.pt")
