"""ResNet with the CIFAR stem: one 3x3 convolution, and no pooling.

transformers has no such option. This file is saved beside the weights, so that they load with
transformers alone, and so it imports nothing else of this package.
"""

from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification


class CifarResNetConfig(ResNetConfig):
    model_type = "cifar_resnet"


class CifarResNetForImageClassification(ResNetForImageClassification):
    config_class = CifarResNetConfig

    def __init__(self, config: CifarResNetConfig) -> None:
        super().__init__(config)
        stem = self.resnet.embedder
        stem.embedder.convolution = nn.Conv2d(
            config.num_channels, config.embedding_size, kernel_size=3, padding=1, bias=False
        )
        stem.add_module("pooler", nn.Identity())
        self.post_init()
