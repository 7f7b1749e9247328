"""torchvision's detectors, from image to boxes."""

import io
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign, batched_nms

import stretto
from tests.harness import GPU, assert_same, check


def candidates(count):
    corners = torch.rand(count, 2) * 20 - 10
    return (
        torch.cat([corners, corners + 2 + torch.rand(count, 1) * 9], 1),
        torch.rand(count),
        torch.randint(3, (count,)),
    )


def test_batched_nms_by_either_of_its_methods_and_saved():
    def model(boxes, scores, labels):
        good = scores > 0.1
        return boxes[good][batched_nms(boxes[good], scores[good], labels[good], 0.4)] * 2

    boxes, scores, labels = candidates(5)
    calls, file = [candidates(20), candidates(1500), (boxes, scores * 0, labels)], io.BytesIO()
    check(model, *calls, shapes=["n=2..2000,4", "n=2..2000", "n=2..2000"], fallback=True).save(file)
    assert_same(stretto.load(io.BytesIO(file.getvalue()))(*calls[0]), model(*calls[0]))


class Pyramid(nn.Module):
    """Two levels, made without products, whose rounding on a GPU could reorder boxes."""

    out_channels = 3

    def forward(self, x):
        return OrderedDict((str(level), nn.functional.avg_pool2d(x, 8 << level) * 9) for level in range(2))


def ssd():
    backbone = Pyramid()
    backbone.out_channels = [3, 3]
    return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2], [2]]), (32, 32), 3, score_thresh=0.3, **FEW)


def retinanet():
    head = detection.retinanet.RetinaNetHead(3, 1, 3)
    for tower, last in ((head.classification_head, "cls_logits"), (head.regression_head, "bbox_reg")):
        tower.conv = nn.Identity()
        nn.init.normal_(getattr(tower, last).weight, std=0.2)
    return detection.RetinaNet(Pyramid(), 3, 32, 64, anchor_generator=anchors(), head=head, **FEW)


def faster_rcnn():
    pool = MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=12)
    model = detection.FasterRCNN(
        Pyramid(), None, 32, 64, rpn_anchor_generator=anchors(), rpn_post_nms_top_n_test=12, box_roi_pool=pool,
        box_head=TwoMLPHead(12, 8), box_predictor=FastRCNNPredictor(8, 3), box_detections_per_img=5,
    )  # fmt: skip
    for weight in model.rpn.parameters():
        nn.init.normal_(weight, std=0.2)
    return model


def anchors():
    return AnchorGenerator(((8,), (16,)), ((1.0,), (1.0,)))


FEW = {"topk_candidates": 10, "detections_per_img": 5}
BOXES = 0.05 if GPU else 1e-4
"""Corners are in pixels, and a GPU's float32 products round their operands to 10 bits."""


@pytest.mark.parametrize("make", [ssd, retinanet, faster_rcnn])
def test_small_detectors(make):
    model, calls = make().eval(), [([torch.rand(3, 40, 48)],) for _ in range(2)]
    assert len(model(*calls[0])[0]["boxes"])
    check(make().eval(), *calls, fallback=True, float32=BOXES)


def test_nothing_is_found():
    model = faster_rcnn().eval()
    model.rpn.score_thresh = 2.0
    check(model, ([torch.rand(3, 32, 32), torch.rand(3, 40, 32)],), fallback=True)


@pytest.mark.parametrize("make", [ssd, retinanet, faster_rcnn])
def test_images_of_any_size(make):
    calls = [([torch.rand(3, *size)],) for size in ((40, 48), (33, 60), (64, 32))]
    check(make().eval(), *calls, shapes=["3,32..64,32..64"], fallback=True, float32=BOXES)
