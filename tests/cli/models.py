"""Factories for the command's tests."""

import torch
from torch import nn


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(10, 4), nn.Linear(4, 4)

    def forward(self, ids, x, scale=2):
        hidden = self.mix(self.words(ids).mean(1) + x).softmax(-1)
        return {"scores": hidden * scale, "total": hidden.sum(-1)}


def pair():
    print("A factory may print.")
    torch.manual_seed(1)
    return Pair()


def retrained():
    model = pair()
    model.mix.weight.data.neg_()
    return model


def linear():
    torch.manual_seed(1)
    return nn.Linear(3, 2), (torch.zeros(2, 3),)


def scripted():
    return torch.jit.script(linear()[0])


def wide():
    return nn.Linear(256, 256)


def loud():
    model = nn.Sequential(linear()[0], nn.ReLU())
    model[0].weight.data = model[0].weight.abs() * 1e5
    return model


def broken():
    return {}["weights"]
