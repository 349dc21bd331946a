"""torchxrayvision's classifiers without their last layer, as `xrv:WEIGHTS`."""

import sys
from contextlib import redirect_stdout

import torchvision
from torch import nn

from xrayfuse.errors import XrayfuseError, make_unknown_name_error
from xrayfuse.networks.encoders import PRETRAINED, Encoder, Request
from xrayfuse.networks.encoders.stages import Stages
from xrayfuse.networks.weights_file import load_state, read_state

try:
    from torchxrayvision import models
except ImportError as error:
    raise XrayfuseError(
        "xrv: encoders need torchxrayvision. In xrayfuse's directory, run: pip install '.[xrv]'"
    ) from error

# The models take one channel with values from -1024 to 1024.
MEAN, STD = [0.5], [1 / 2048]


def build_encoder(request: Request) -> Encoder:
    name = request.name.removeprefix("xrv:")
    if name not in (model_names := [key for key in models.model_urls if "-res" in key]):
        raise make_unknown_name_error("torchxrayvision model", name, model_names)
    is_densenet = name.startswith("densenet")
    if request.weights == PRETRAINED:
        with redirect_stdout(sys.stderr):  # It reports its download.
            model = models.get_model(name)
        model = model if is_densenet else model.model
    else:
        model = models.DenseNet() if is_densenet else _build_grey_resnet()
    if request.has_file:
        model.classifier = model.fc = model.op_threshs = None
        state = read_state(request.weights)
        state.pop("op_threshs", None)
        load_state(model, state, request.weights, model)

    stages = _split_densenet(model.features) if is_densenet else _split_resnet(model)
    if request.layers is None:
        module: nn.Module = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    else:
        module = Stages(stages, request.layers)
    return Encoder(module, models.model_urls[name]["input_resolution"], MEAN, STD)


def _build_grey_resnet() -> nn.Module:
    """Build the architecture with torchvision, since torchxrayvision's class always downloads."""
    model = torchvision.models.resnet50()
    model.conv1 = nn.Conv2d(1, 64, kernel_size=7, stride=2, padding=3, bias=False)
    return model


def _split_densenet(features: nn.Sequential) -> list[nn.Module]:
    """Return the stages as timm defines them: the stem, then each dense block."""
    last_stage = nn.Sequential(*features[9:], nn.ReLU())
    return [features[:3], features[3:5], features[5:7], features[7:9], last_stage]


def _split_resnet(model: torchvision.models.ResNet) -> list[nn.Module]:
    stem = nn.Sequential(model.conv1, model.bn1, model.relu)
    first_stage = nn.Sequential(model.maxpool, model.layer1)
    return [stem, first_stage, model.layer2, model.layer3, model.layer4]
