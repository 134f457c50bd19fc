"""Architectures of timm, torchvision and diffusers."""

import diffusers
import timm
import torch
from torchvision import models
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from zoo_entry import Architecture, images


def pictures(rows, length):
    return (images(rows, 64 if length % 2 else 96),)


def of_timm(name, batch=lambda rows, _: (images(rows),), **sizes):
    def build():
        return timm.create_model(name, num_classes=10, **sizes)

    return Architecture(name, "timm", "images", build, batch)


def of_torchvision(name, task="images", batch=pictures, **sizes):
    def build():
        return models.get_model(name, num_classes=10, **sizes)

    return Architecture(name, "torchvision", task, build, batch)


def annotated(rows, length):
    corners = [torch.rand(1 + (length + row) % 3, 2) * 24 for row in range(rows)]
    targets = [
        {"boxes": torch.cat([c, c + 36], 1), "labels": 1 + torch.arange(len(c)) % 2}
        for c in corners
    ]
    return list(images(rows).sigmoid()), targets


def retinanet():
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    return models.detection.RetinaNet(backbone, 3, min_size=64, max_size=64)


def of_diffusers(name, batch, **sizes):
    def build():
        return getattr(diffusers, name)(**sizes)

    return Architecture(name, "diffusers", "diffusion", build, batch)


def noisy(rows, length, channels=3):
    return images(rows, 16 if length % 2 else 24, channels), torch.randint(1000, (rows,))


ARCHITECTURES = [
    of_timm("resnet10t", pictures),
    of_timm("efficientnet_b0", pictures),
    of_timm("regnety_002", pictures),
    of_timm("convnextv2_atto", pictures),
    of_timm("mobilevit_xxs"),
    of_timm("vit_tiny_patch16_224", img_size=64, depth=2),
    of_timm("eva02_tiny_patch14_224", img_size=64, patch_size=16, depth=2),
    of_timm("mixer_s16_224", img_size=64),
    of_timm("swinv2_tiny_window8_256", img_size=64, embed_dim=24, depths=(2, 2, 2, 2)),
    of_torchvision("mobilenet_v3_small"),
    of_torchvision("shufflenet_v2_x0_5"),
    of_torchvision("squeezenet1_1"),
    of_torchvision("r3d_18", "video", lambda rows, length: (torch.randn(rows, 3, length, 32, 32),)),
    of_torchvision("lraspp_mobilenet_v3_large", "segmentation", weights_backbone=None),
    of_torchvision("deeplabv3_mobilenet_v3_large", "segmentation", weights_backbone=None),
    Architecture("RetinaNet", "torchvision", "detection", retinanet, annotated),
    of_diffusers("UNet2DModel", noisy, block_out_channels=[32] * 4, layers_per_block=1),
    of_diffusers(
        "UNet2DConditionModel",
        lambda rows, length: (*noisy(rows, length, 4), torch.randn(rows, length, 16)),
        block_out_channels=[32] * 4,
        layers_per_block=1,
        cross_attention_dim=16,
    ),
    of_diffusers("AutoencoderKL", lambda rows, length: noisy(rows, length)[:1]),
    of_diffusers(
        "DiTTransformer2DModel",
        lambda rows, _: (*noisy(rows, 1, 4), torch.arange(rows)),
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=2,
        sample_size=16,
    ),
]
