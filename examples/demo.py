"""Compiles a pretrained ResNet-18 with a dynamic batch, and checks it against PyTorch."""

import statistics
import sys
import time

import timm
import torch

import stretto

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


def milliseconds(model, images):
    times = []
    for _ in range(100):
        start = time.perf_counter()
        model(images)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


@torch.no_grad()
def main():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(DEVICE)
    fast = stretto.compile(model, shapes={"x": "batch=1..16@8,3,224,224"}, precision="fp16")
    print(fast.report, end="\n\n")
    for batch in (1, 8, 16):
        images = torch.randn(batch, 3, 224, 224, device=DEVICE)
        expected = model(images)
        error = (fast(images) - expected).norm() / expected.norm()
        line = f"Batch {batch:2}: relative error {error:.1e} against PyTorch in float32"
        if GPU:
            line += f"; Stretto {milliseconds(fast, images):.2f} ms, PyTorch {milliseconds(model, images):.2f} ms"
        print(line)
        if not error < 1e-2:
            sys.exit("The compiled model does not match PyTorch.")


if __name__ == "__main__":
    main()
