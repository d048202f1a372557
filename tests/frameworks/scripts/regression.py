"""The problem that every script trains on. Each step uses all samples, so their order and sharding do not matter."""

import torch

STEPS = 5
SAMPLES = 16
RATE = 0.1


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.hidden = torch.nn.Linear(6, 12)
        self.output = torch.nn.Linear(12, 2)

    def forward(self, inputs, labels):
        return {"loss": torch.nn.functional.mse_loss(self.output(self.hidden(inputs).tanh()), labels)}


def dataset():
    values = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(2))
    return [{"inputs": row[:6], "labels": row[6:]} for row in values]


def loader(ranks):
    return torch.utils.data.DataLoader(dataset(), batch_size=SAMPLES // ranks)


def shard(rank, ranks):
    return torch.utils.data.default_collate(dataset()[rank::ranks])


def optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=RATE)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def train_alone():
    model = Model()
    descent = optimizer(model)
    for _ in range(STEPS):
        descent.zero_grad()
        model(**shard(0, 1))["loss"].backward()
        descent.step()
    return weights(model)
