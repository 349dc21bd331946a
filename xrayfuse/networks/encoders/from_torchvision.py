"""AlexNet, which timm lacks."""

import re

import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from xrayfuse.networks.encoders import PRETRAINED, Encoder, Request
from xrayfuse.networks.encoders.stages import Stages
from xrayfuse.networks.weights_file import load_state, read_state


def build_encoder(request: Request) -> Encoder:
    model = torchvision.models.alexnet(weights="DEFAULT" if request.weights == PRETRAINED else None)
    model.classifier[-1] = nn.Identity()
    features = model.features
    if request.has_file:
        state = read_state(request.weights)
        state = {re.sub(r"stages\.\d\.", "features.", key): state[key] for key in state}
        target = model if request.layers is None else nn.ModuleDict({"features": features})
        load_state(target, state, request.weights, model)
    if request.layers is not None:
        model = Stages([features[:3], features[3:6], features[6:]], request.layers)
    return Encoder(model, 224, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
