"""Fills a model's bucket tables when it starts: chooses the buckets, builds those that it lacks, and tries them."""

import math
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import torch

from stretto.errors import StrettoError
from stretto.graph.sizes import Point
from stretto.program.report import describe
from stretto.progress import progress
from stretto.runtime.ladder import Ladder
from stretto.runtime.plans import Plan
from stretto.runtime.store import plan_for, platform
from stretto.runtime.table import BucketTable, Site
from stretto.runtime.trial import is_miscompiled, is_wrong
from stretto.system import cores
from stretto.targets.tensorrt import layers, library
from stretto.targets.tensorrt.build import jobs, processes
from stretto.targets.tensorrt.execution import LoadedPlan
from stretto.targets.tensorrt.padding.weights import without_data
from stretto.targets.tensorrt.step import Bucket, Ranges

MEMORY_SHARE = 0.1
"""A model's buckets and further workspaces may take this much of the GPU's memory, besides one copy of the weights."""
BYTES_A_CONTEXT = 72 << 20
"""What TensorRT takes on the GPU for each workspace in which a plan is ready to run (`COSTLY_CONTEXTS`)."""
MAX_FIRST, MAX_FOR_ONE_LISTED = 24, 4
"""How many buckets an engine starts with at most, and how many a listed size gets if it leaves symbols open."""
MIN_GAIN = 0.005
_GPU_BYTES_A_PROCESS = 1 << 30
_USUAL_GPU_BYTES = 16 << 30


def budget(site: Site) -> float:
    total = _USUAL_GPU_BYTES if site.gpu is None else torch.cuda.get_device_properties(site.device).total_memory
    return MEMORY_SHARE * total


def bytes_each(table: BucketTable) -> int:
    """What one more bucket takes on the GPU, with the weights that it cannot share."""
    shared = {weight.constant for weight in table.padding.weights}
    constants = (layer.op for layer in table.step.graph.layers if isinstance(layer.op, layers.Constant))
    own = sum(constant.data.size for constant in constants if constant not in shared)
    return own + BYTES_A_CONTEXT * table.site.workspaces


def bytes_of_contexts(tables: Sequence[BucketTable]) -> int:
    """What one more workspace takes on the GPU, besides its scratch memory."""
    return BYTES_A_CONTEXT * sum(len(table.plans()) for table in tables)


def bytes_left(tables: Sequence[BucketTable]) -> float:
    return budget(tables[0].site) - sum(len(table.entries) * bytes_each(table) for table in tables if table.entries)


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
        if site.store and plan.loaded.refused_kernels:
            site.store.put(key, plan.loaded.kernel_bytes())
        return plan

    def passed(self, bucket: Bucket, plan: Plan | None) -> Bucket:
        """A new bucket that has been tried, as it is kept."""
        bucket = replace(bucket, kernels=plan.loaded.kernel_bytes() if plan else b"", platform=self._platform)
        if self._site.store and self._table.has_layers:
            content = b"".join([len(bucket.plan).to_bytes(8), bucket.plan, bucket.kernels])
            self._site.store.put(self._key(bucket.ranges), content)
        return bucket


def _listed(table: BucketTable, points: Sequence[Point]) -> Iterator[Bucket]:
    for point in points:
        ladder = Ladder(table.step.graph, table.padding, table.condition, point)
        if any(symbol.name in point for symbol in ladder.symbols):
            chosen = ladder.choose(ladder.expected_calls(), [], MAX_FOR_ONE_LISTED, MIN_GAIN, math.inf)
            yield from (Bucket(ranges, listed=True) for ranges in chosen)


def _wanted(tables: Sequence[BucketTable], listed: Sequence[Point], covers: bool) -> dict[BucketTable, list[Bucket]]:
    """Each engine gets an equal share of the budget. The sizes that the user lists are outside it."""
    wanted = {table: {bucket.ranges: bucket for bucket in table.step.buckets} for table in tables}
    share = budget(tables[0].site) / len(tables)
    for table, buckets in wanted.items():
        if not table.has_layers or not (listed or covers) or not table.ladder.symbols:
            continue
        if not any(bucket.listed for bucket in buckets.values()):
            buckets |= {bucket.ranges: bucket for bucket in _listed(table, listed)}
        if covers and not table.step.covered:
            most, ladder = min(MAX_FIRST, max(1, int(share / 2 // bytes_each(table)))), table.ladder
            chosen = ladder.choose(ladder.expected_calls(), list(buckets), most, MIN_GAIN, budget(table.site) / 2)
            buckets |= {ranges: Bucket(ranges) for ranges in chosen}
            table.step = replace(table.step, covered=True)
    return {table: list(buckets.values()) for table, buckets in wanted.items() if buckets}


def _built(
    site: Site, missing: Sequence[tuple[BucketMaker, Bucket]], cautious: bool
) -> Generator[Bucket | StrettoError, None, None]:
    """In order. Starting a process takes seconds, so a lone bucket's kernels are compiled when it is loaded."""
    count = min(len(missing), cores()) if site.tensorrt == library.RTX else 1  # Classic times kernels on the GPU.
    if site.gpu is not None:
        count = min(count, torch.cuda.mem_get_info(site.device)[0] // 2 // _GPU_BYTES_A_PROCESS)
    work = [maker.job(bucket, compiles_kernels=count > 1, cautious=cautious) for maker, bucket in missing]
    return processes.each(work, site.tensorrt, count if count > 1 else 0, site.gpu or 0)


def _add(
    found: Sequence[tuple[BucketTable, Bucket]], makers: Mapping[BucketTable, BucketMaker], cautious: bool
) -> list[tuple[BucketTable, Bucket, str]]:
    """Put each bucket in its table, once it is built and tried. Returns those that fail, with the reason."""
    if not found:
        return []
    site, failures = found[0][0].site, []
    missing = [(makers[table], bucket) for table, bucket in found if not makers[table].is_ready(bucket)]
    general = cache(lambda table: Plan.general(table.step, site.tensorrt, site.device, site.store))
    with progress(quiet=not missing) as announce, closing(_built(site, missing, cautious)) as built:
        for done, (table, given) in enumerate(found):
            announce("Building buckets", done, len(found))
            maker = makers[table]
            if maker.is_ready(given):
                table.add(given, maker.load(given))
            elif isinstance(bucket := next(built), StrettoError):
                failures.append((table, given, f"it does not build: {bucket}"))
            elif (
                (plan := maker.load(bucket))
                and table.has_layers
                and is_wrong(plan, table.ladder.inside(bucket.ranges), site.device, partial(general, table))
            ):
                failures.append((table, given, "it was wrong when it was tried"))
            else:
                table.add(maker.passed(bucket, plan), plan)
    return failures


def _try_dynamic_engine(table: BucketTable) -> None:
    """If calls can reach it. It may have been built with no GPU, for another one, or just now from a saved file."""
    site = table.site
    if site.gpu is None or not table.has_layers or table.is_complete():
        return
    if is_miscompiled(
        table.step, partial(plan_for, tensorrt=site.tensorrt, store=site.store), site.tensorrt, site.store
    ):
        raise StrettoError(
            "On this GPU, TensorRT gives wrong results for one of the model's dynamic engines. If the model "
            "is compiled here, Stretto cuts such an engine into smaller ones that are right."
        )


def fill(tables: Sequence[BucketTable], listed: Sequence[Point], covers: bool) -> list[str]:
    """Give the tables their saved buckets, those `listed`, and if it `covers`, a ladder over the whole range.

    A bucket that fails is built again with fewer fusions. Returns a note for each that fails twice.
    A larger one, or the dynamic engine, takes its calls.
    """
    if not (tables := [table for table in tables if table.step.graph.dynamic]):
        return []
    wanted = _wanted(tables, listed, covers)
    makers = {table: BucketMaker(table) for table in wanted}
    found = [(table, makers[table].cached(bucket)) for table, buckets in wanted.items() for bucket in buckets]
    is_new = not all(makers[table].is_ready(bucket) for table, bucket in found)
    failures = _add(found, makers, cautious=False)
    again = [(table, bucket) for table, bucket, _ in failures if table.has_layers]
    failures = [failure for failure in failures if not failure[0].has_layers] + _add(again, makers, cautious=True)
    for table in tables:
        _try_dynamic_engine(table)
    if is_new and tables[0].site.gpu is not None:  # The evaluator may have taken gigabytes for the trials.
        torch.cuda.empty_cache()
    return [f"The bucket for {describe(bucket.ranges)} is left out, as {reason}" for _, bucket, reason in failures]
