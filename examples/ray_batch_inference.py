"""Batch inference on Ray Data: compile once, then let each worker load the saved file.

    python examples/ray_batch_inference.py resnet18.a1_in1k.stretto images/ scores/ --batch-size 8

The Parquet files need a column for each input of the model. Every column is kept, and the
model's result, which must be one tensor, is added as "output".
"""

import argparse
import io
from pathlib import Path

import numpy as np
import ray

import stretto


class Predictor:
    def __init__(self, saved: ray.ObjectRef, columns: list[str]) -> None:
        self.model = stretto.load(io.BytesIO(ray.get(saved)))
        self.columns = columns

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        # A column of lists arrives as an array of arrays.
        inputs = [np.stack(batch[name]) if batch[name].dtype == object else batch[name] for name in self.columns]
        return batch | {"output": self.model(*inputs)}


def predict(rows: ray.data.Dataset, model: Path, columns: list[str], batch_size: int, workers: int) -> ray.data.Dataset:
    """The last batch is smaller than the others, so the model's batch size must range from 1."""
    saved = ray.put(model.read_bytes())  # One copy for each node, and no shared file system.
    return rows.map_batches(
        Predictor,
        fn_constructor_args=(saved, columns),
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_gpus=1 if ray.cluster_resources().get("GPU") else 0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a file that `stretto compile` wrote")
    parser.add_argument("source", help="a Parquet file or folder")
    parser.add_argument("target", help="the folder to write to")
    parser.add_argument("--columns", nargs="+", default=["x"], help="the model's inputs, in order")
    parser.add_argument("--batch-size", type=int, default=8, help="at most the model's largest")
    parser.add_argument("--workers", type=int, default=1, help="each takes a GPU, if the cluster has any")
    args = parser.parse_args()
    rows = ray.data.read_parquet(args.source)
    predict(rows, args.model, args.columns, args.batch_size, args.workers).write_parquet(args.target)


if __name__ == "__main__":
    main()
