"""Adds buckets where a model's calls fall. They are built in another process, while calls go on."""

import sys
import threading
import time
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from queue import SimpleQueue

import torch

from stretto.errors import StrettoError, StrettoWarning
from stretto.graph.sizes import Point
from stretto.program.report import describe
from stretto.runtime.bucket_maker import BucketMaker
from stretto.runtime.bucketing import budget, bytes_each, bytes_left
from stretto.runtime.cuda_graph import enter_thread, own_stream
from stretto.runtime.ladder import SAMPLES
from stretto.runtime.mixed import MixedPlan
from stretto.runtime.plans import Plan
from stretto.runtime.table import BucketTable
from stretto.runtime.trial import is_wrong
from stretto.targets.tensorrt import library
from stretto.targets.tensorrt.build import processes
from stretto.targets.tensorrt.execution import LoadedPlan
from stretto.targets.tensorrt.step import Bucket, Ranges

CALLS_A_ROUND = 2000
UNSERVED_WEIGHT = 40
"""A call that no bucket takes counts as so many, since it is so much slower."""
MIN_GAIN = 0.05
MAX_ADDED = 16
HOTTEST = 8
"""How many of the commonest sizes may get a bucket with no padding."""
MAX_COUNTED = 4096
_TURN, _PAUSE = 2e-4, 1e-4


def give_way() -> None:
    """Make this thread let go of the interpreter every fifth of a millisecond.

    A call lets go of it about ten times, and Python would otherwise take 5 ms to hand it back each time.
    """
    since = time.perf_counter()

    def pause(*event: object) -> None:
        nonlocal since
        if time.perf_counter() - since > _TURN:
            time.sleep(_PAUSE)
            since = time.perf_counter()

    sys.setprofile(pause)


@cache
def _background() -> SimpleQueue[Callable[[], None]]:
    """Jobs for one lasting thread. A new one for each round may get a new malloc arena, which keeps its megabytes."""
    jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def work() -> None:
        give_way()
        while True:
            try:
                jobs.get()()
            except Exception as error:  # Other models' jobs must go on.
                sys.excepthook(type(error), error, error.__traceback__)

    threading.Thread(target=work, name="stretto", daemon=True).start()
    return jobs


class Refiner:
    """Counts calls, and after each round of them builds the one bucket that would have saved most time."""

    def __init__(self, tables: Sequence[BucketTable]) -> None:
        self._tables, self._lock = tables, threading.Lock()
        self._calls: defaultdict[BucketTable, Counter[object]] = defaultdict(Counter)
        self._points: dict[tuple[BucketTable, object], Point] = {}
        self._weights: Counter[BucketTable] = Counter()
        self._tried: set[tuple[BucketTable, Ranges]] = set()
        self.is_working = False
        """In the background, towards a new bucket."""
        self.for_caller: Callable[[], None] | None = None
        """The next step towards a new bucket, if it must run on a thread that is calling the model."""
        self.added = 0

    def count(self, table: BucketTable, key: object, point: Point, served: bool = True) -> None:
        with self._lock:
            if len(self._points) >= MAX_COUNTED:
                self._points.clear()
                self._calls.clear()
            self._points[table, key] = point
            self._calls[table][key] += 1
            self._weights[table] += 1 if served else UNSERVED_WEIGHT
            if self._weights[table] >= CALLS_A_ROUND and not self.is_busy():
                self._start(table)

    def is_busy(self) -> bool:
        return self.is_working or self.for_caller is not None

    def _working_on(self, work: Callable[..., None], *args: object) -> Callable[[], None]:
        """A job, from now until the end of which `is_working` holds."""

        def job() -> None:
            try:
                work(*args)
            finally:
                self.is_working = False

        self.is_working = True
        return job

    def _start(self, table: BucketTable) -> None:
        calls = [(self._points[table, key], count) for key, count in self._calls.pop(table).most_common(SAMPLES)]
        del self._weights[table]
        # Classic TensorRT times kernels as it builds, which would take the GPU and its memory from calls.
        if len(self._tried) < MAX_ADDED and table.has_layers and table.site.tensorrt == library.RTX:
            _background().put(self._working_on(self._build, table, calls))

    def _build(self, table: BucketTable, calls: list[tuple[Point, int]]) -> None:
        # Stretto's own kernels work only on a call's true rows, so a tighter bucket would gain little.
        calls = [call for call in calls if not isinstance((table.find(call[0]) or (None, None))[1], MixedPlan)]
        if not calls or not table.ladder.symbols or bytes_left(self._tables) < bytes_each(table):
            return
        have = [*(bucket.ranges for bucket in table.buckets), *(r for other, r in self._tried if other is table)]
        for ranges in table.ladder.choose(
            table.ladder.calls(calls), have, 1, MIN_GAIN, budget(table.site) / 2, HOTTEST
        ):
            self._tried.add((table, ranges))
            maker, site = BucketMaker(table), table.site
            bucket: Bucket | StrettoError = maker.cached(Bucket(ranges))
            for cautious in (False, True):
                if isinstance(bucket, StrettoError) or not bucket.plan:
                    job = maker.job(Bucket(ranges), compiles_kernels=True, cautious=cautious)
                    (bucket,) = processes.each([job], site.tensorrt, 1, site.gpu or 0)
            if isinstance(bucket, Bucket):
                self.for_caller = partial(self._open, table, maker, bucket, zlib.decompress(bucket.plan))
            else:
                _give_up(ranges, bucket)

    def take_step(self) -> None:
        """Do what may record a CUDA graph (`LOADING_CAPTURES`), in steps that each keep a call waiting only briefly.

        In the background, it would make the application's own `torch.cuda.synchronize()` fail.
        """
        with self._lock:
            if not self.is_working and (step := self.for_caller):
                self.for_caller = None
                step()

    def _open(self, table: BucketTable, maker: BucketMaker, bucket: Bucket, plan: bytes) -> None:
        try:
            self.for_caller = partial(self._add_kernels, table, maker, bucket, LoadedPlan(plan, table.site.tensorrt))
        except StrettoError as error:
            _give_up(bucket.ranges, error)

    def _add_kernels(self, table: BucketTable, maker: BucketMaker, bucket: Bucket, loaded: LoadedPlan) -> None:
        loaded.add_kernels([bucket.kernels])
        if loaded.refused_kernels:  # Compiling them again records too.
            self._adopt(table, maker, bucket, loaded)
        else:  # Python waits for this thread when it exits, since TensorRT would crash.
            job = self._working_on(self._adopt_aside, table, maker, bucket, loaded)
            threading.Thread(target=job, daemon=False).start()

    def _adopt_aside(self, table: BucketTable, maker: BucketMaker, bucket: Bucket, loaded: LoadedPlan) -> None:
        enter_thread(table.site.device.index)
        give_way()
        self._adopt(table, maker, bucket, loaded)

    def _adopt(self, table: BucketTable, maker: BucketMaker, bucket: Bucket, loaded: LoadedPlan) -> None:
        point, device = table.ladder.inside(bucket.ranges), table.site.device
        try:
            # PyTorch's first stream makes a whole pool of them, and no other thread runs meanwhile.
            with torch.cuda.device(device), torch.cuda.stream(stream := own_stream(device.index, owner=maker)):
                plan = Plan.of_bucket(table.step, bucket.ranges, loaded, table.site.weights)
                serving = partial(table.plan_for, point)
                if not maker.is_ready(bucket) and is_wrong(plan, point, device, serving, evaluates=False):
                    raise StrettoError("it was wrong when it was tried")
                stream.synchronize()
                for _ in range(table.site.workspaces - 1):
                    plan.add_spare()
        except (StrettoError, torch.OutOfMemoryError) as error:
            _give_up(bucket.ranges, error)
        else:
            table.add(maker.passed(bucket, plan), plan)
            self.added += 1


def _give_up(ranges: Ranges, error: Exception) -> None:
    warnings.warn(f"Calls at {describe(ranges)} get no bucket of their own: {error}", StrettoWarning, stacklevel=1)
