"""Builds, caches and loads the buckets of one engine."""

import zlib
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stretto.runtime.plans import Plan
from stretto.runtime.store import platform
from stretto.runtime.table import BucketTable, Site
from stretto.system import cores
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import jobs, processes
from stretto.targets.tensorrt.execution import LoadedPlan
from stretto.targets.tensorrt.padding.weights import without_data
from stretto.targets.tensorrt.step import Bucket, Ranges

_GPU_BYTES_A_PROCESS = 1 << 30


def processes_for(site: Site, work: int) -> int:
    """How many may build side by side."""
    count = min(work, cores()) if site.tensorrt == library.RTX else 1  # Classic times kernels on the GPU.
    if site.gpu is not None:
        count = min(count, torch.cuda.mem_get_info(site.device)[0] // 2 // _GPU_BYTES_A_PROCESS)
    return count


def side_by_side(site: Site, work: Sequence[processes.Job]) -> Generator[Any, None, None]:
    """Each job's reply, from processes that end with the last."""
    return processes.each(work, site.tensorrt, max(processes_for(site, len(work)), bool(work)), site.gpu or 0)


class BucketMaker:
    """Makes one engine's buckets, and keeps them in the cache."""

    def __init__(self, table: BucketTable) -> None:
        self._table, self._site = table, table.site
        self._graph, self._shared = without_data(table.step.graph, table.padding.weights)
        self._platform = platform(self._site.tensorrt, self._site.gpu)

    def _key(self, ranges: Ranges) -> str:
        inputs = self._table.padding.sizes, [weight.order for weight in self._shared]
        return f"bucket; {self._platform}; {self._graph.digest}; {inputs}; {ranges}"

    def is_ready(self, bucket: Bucket) -> bool:
        """Whether it has been built, and on a GPU, compiled and tried on this kind."""
        return bool(bucket.plan) and (self._site.gpu is None or bucket.platform == self._platform)

    def cached(self, bucket: Bucket) -> Bucket:
        store = self._site.store
        if self.is_ready(bucket) or not store or not self._table.has_layers:
            return bucket
        if (both := store.get(self._key(bucket.ranges))) is None:
            return bucket
        end = 8 + int.from_bytes(both[:8])
        return replace(bucket, plan=both[8:end], kernels=both[end:], platform=self._platform)

    def job(self, bucket: Bucket, compiles_kernels: bool, cautious: bool) -> processes.Job:
        return partial(
            jobs.build_bucket,
            graph=self._graph,
            shared=self._shared,
            true=self._table.padding.sizes,
            bucket=Bucket(bucket.ranges, bucket.listed, b"" if cautious else bytes(bucket.plan)),
            on_gpu=compiles_kernels and self._site.gpu is not None,
            cautious=cautious,
        )

    def load(self, bucket: Bucket) -> Plan | None:
        site = self._site
        if site.gpu is None:
            return None
        key = f"kernels in place of {len(bucket.kernels)}; {zlib.crc32(bucket.kernels)}; {self._platform}"
        kernels = (site.store and site.store.get(key)) or bucket.kernels
        loaded = LoadedPlan(zlib.decompress(bucket.plan), site.tensorrt, [kernels] if kernels else [])
        plan = Plan.of_bucket(self._table.step, bucket.ranges, loaded, site.weights)
        if site.store and loaded.refused_kernels:
            site.store.put(key, loaded.kernel_bytes())
        return plan

    def passed(self, bucket: Bucket, plan: Plan | None) -> Bucket:
        """A new bucket that has been tried, as it is kept."""
        kernels = plan.loaded.kernel_bytes() if plan and isinstance(plan.loaded, LoadedPlan) else b""
        bucket = replace(bucket, kernels=kernels, platform=self._platform)
        if self._site.store and self._table.has_layers:
            content = b"".join([len(bucket.plan).to_bytes(8), bucket.plan, bucket.kernels])
            self._site.store.put(self._key(bucket.ranges), content)
        return bucket
