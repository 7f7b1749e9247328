"""Fills a model's bucket tables when it starts: chooses the buckets, builds those that it lacks, and tries them."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import torch

from stretto.errors import StrettoError
from stretto.graph.sizes import Point
from stretto.program.report import describe
from stretto.progress import progress
from stretto.runtime.bucket_maker import BucketMaker, processes_for
from stretto.runtime.choosing import Chooser, await_kernels
from stretto.runtime.ladder import Ladder
from stretto.runtime.plans import Plan
from stretto.runtime.store import plan_for
from stretto.runtime.table import BucketTable, Site
from stretto.runtime.trial import is_miscompiled, is_wrong
from stretto.targets.tensorrt import layers
from stretto.targets.tensorrt.build import processes
from stretto.targets.tensorrt.step import Bucket

MEMORY_SHARE = 0.1
"""A model's buckets and further workspaces may take this much of the GPU's memory, besides one copy of the weights."""
BYTES_A_CONTEXT = 72 << 20
"""What TensorRT takes on the GPU for each workspace in which a plan is ready to run (`COSTLY_CONTEXTS`)."""
MAX_FIRST, MAX_FOR_ONE_LISTED = 24, 4
"""How many buckets an engine starts with at most, and how many a listed size gets if it leaves symbols open."""
MIN_GAIN = 0.005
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
    return BYTES_A_CONTEXT * sum(plan.contexts for table in tables for plan in table.plans())


def bytes_left(tables: Sequence[BucketTable]) -> float:
    counts = {table: sum(plan.contexts if plan else 1 for _, plan in table.entries) for table in tables}
    return budget(tables[0].site) - sum(count * bytes_each(table) for table, count in counts.items() if count)


def _listed(table: BucketTable, points: Sequence[Point]) -> Iterator[Bucket]:
    for point in points:
        ladder = Ladder(table.step.graph, table.padding, table.condition, point)
        if any(symbol.name in point for symbol in ladder.symbols):
            chosen = ladder.choose(ladder.expected_calls(), [], MAX_FOR_ONE_LISTED, MIN_GAIN, math.inf)
            yield from (Bucket(ranges, listed=True) for ranges in chosen)


def _wanted(
    tables: Sequence[BucketTable], choosers: Mapping[BucketTable, Chooser], listed: Sequence[Point], covers: bool
) -> dict[BucketTable, list[Bucket]]:
    """Each engine gets an equal share of the budget. The sizes that the user lists are outside it."""
    wanted = {table: {bucket.ranges: bucket for bucket in table.step.buckets} for table in tables}
    share = budget(tables[0].site) / len(tables)
    for table, buckets in wanted.items():
        if not table.has_layers or not (listed or covers) or not table.ladder.symbols:
            continue
        if not any(bucket.listed for bucket in buckets.values()):
            buckets |= {bucket.ranges: bucket for bucket in _listed(table, listed)}
        if covers and not table.step.covered:
            most, ladder = min(MAX_FIRST, int(share / 2 // bytes_each(table))), table.ladder
            most = max(1, most // (choosers[table].contexts if table in choosers else 1))
            chosen = ladder.choose(ladder.expected_calls(), list(buckets), most, MIN_GAIN, budget(table.site) / 2)
            buckets |= {ranges: Bucket(ranges) for ranges in chosen}
            table.step = replace(table.step, covered=True)
    return {table: list(buckets.values()) for table, buckets in wanted.items() if buckets}


def _built(
    site: Site, missing: Sequence[tuple[BucketMaker, Bucket]], cautious: bool
) -> Generator[Bucket | StrettoError, None, None]:
    """In order. Starting a process takes seconds, so a lone bucket's kernels are compiled when it is loaded."""
    count = processes_for(site, len(missing))
    work = [maker.job(bucket, compiles_kernels=count > 1, cautious=cautious) for maker, bucket in missing]
    return processes.each(work, site.tensorrt, count if count > 1 else 0, site.gpu or 0)


def _add(
    found: Sequence[tuple[BucketTable, Bucket]],
    makers: Mapping[BucketTable, BucketMaker],
    choosers: Mapping[BucketTable, Chooser],
    cautious: bool,
) -> list[tuple[BucketTable, Bucket, str]]:
    """Put each bucket in its table, once it is built and tried. Returns those that fail, with the reason.

    One whose calls are known to go to Stretto's own kernels is not loaded.
    """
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
                choice = choosers[table].known(given.ranges) if table in choosers else None
                table.add(given, None if choice and choice.tiles else maker.load(given))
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


def _choose(table: BucketTable, chooser: Chooser | None) -> list[str]:
    """With no GPU, what a file says of the last one is kept."""
    choices, failures = chooser.choose() if chooser else ([], [])
    await_kernels(table.step.graph)  # Even if they are not wanted, nothing is left running.
    if table.site.gpu is not None:
        table.step = replace(table.step, choices=tuple(choices))
        for bucket in [bucket for bucket, plan in table.entries if plan is None]:
            table.replace(bucket.ranges, BucketMaker(table).load(bucket))
    places = [(f" at {describe(ranges)}" if ranges else "", reason) for ranges, reason in failures]
    return [f"Stretto's own kernels are not used{place}, as {reason}" for place, reason in places]


def fill(tables: Sequence[BucketTable], listed: Sequence[Point], covers: bool) -> list[str]:
    """Give the tables their saved buckets, those `listed`, and if it `covers`, a ladder over the whole range.

    A bucket that fails is built again with fewer fusions. Returns a note for each that fails twice.
    A larger one, or the dynamic engine, takes its calls.
    """
    choosers = {table: chooser for table in tables if (chooser := Chooser.of(table))}
    dynamic = [table for table in tables if table.step.graph.dynamic]
    wanted = _wanted(dynamic, choosers, listed, covers) if dynamic else {}
    makers = {table: BucketMaker(table) for table in wanted}
    found = [(table, makers[table].cached(bucket)) for table, buckets in wanted.items() for bucket in buckets]
    is_new = not all(makers[table].is_ready(bucket) for table, bucket in found)
    failures = _add(found, makers, choosers, cautious=False)
    again = [(table, bucket) for table, bucket, _ in failures if table.has_layers]
    failures = [x for x in failures if not x[0].has_layers] + _add(again, makers, choosers, cautious=True)
    notes = [f"The bucket for {describe(bucket.ranges)} is left out, as {reason}" for _, bucket, reason in failures]
    for table in dynamic:
        _try_dynamic_engine(table)
    for table in tables:
        notes += _choose(table, choosers.get(table))
    if (is_new or choosers) and tables[0].site.gpu is not None:  # Trials and the plans that lost took gigabytes.
        tables[0].site.weights.release_unused()
        torch.cuda.empty_cache()
    return notes
