"""The bucket table, which says for one engine which plan takes a call of given sizes."""

import threading
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from stretto.graph.sizes import Condition, Point
from stretto.runtime.ladder import Ladder, contains
from stretto.runtime.plans import DeviceWeights, Plan
from stretto.runtime.store import Store
from stretto.targets.tensorrt.padding import padding_of
from stretto.targets.tensorrt.step import Bucket, EngineStep, Padding, Ranges


@dataclass
class Site:
    """Where a model's engines run, and what they share there."""

    tensorrt: str
    device: torch.device
    store: Store | None
    kernels: bool = False
    """Whether Stretto's own kernels may run here."""
    skips_padding: bool = False
    workspaces: int = 1
    weights: DeviceWeights = field(init=False)

    def __post_init__(self) -> None:
        self.weights = DeviceWeights(self.device)

    @property
    def gpu(self) -> int | None:
        return self.device.index if self.device.type == "cuda" else None


class BucketTable:
    def __init__(self, step: EngineStep, condition: Condition, site: Site) -> None:
        self.step, self.condition, self.site = step, condition, site
        self.entries: tuple[tuple[Bucket, Plan | None], ...] = ()
        """The fastest first. With no GPU there are no plans. It is replaced whole, so that readers need no lock."""
        self._general: Plan | None = None
        self._loading = threading.Lock()

    @property
    def has_layers(self) -> bool:
        return self.step.left_out is None

    @property
    def padding(self) -> Padding:
        if self.step.padding is None:  # The file is older than buckets.
            self.step = replace(self.step, padding=padding_of(self.step.graph, {}))
        assert self.step.padding
        return self.step.padding

    @cached_property
    def ladder(self) -> Ladder:
        return Ladder(self.step.graph, self.padding, self.condition)

    @property
    def buckets(self) -> tuple[Bucket, ...]:
        return tuple(bucket for bucket, _ in self.entries)

    def plans(self) -> list[Plan]:
        """Those that are on the GPU."""
        return [plan for plan in (*(plan for _, plan in self.entries), self._general) if plan]

    def find(self, point: Point) -> tuple[Bucket, Plan | None] | None:
        return next((entry for entry in self.entries if contains(entry[0].ranges, point)), None)

    def plan_for(self, point: Point) -> Plan:
        found = self.find(point)
        return found[1] if found and found[1] else self.general()

    def plan_of(self, ranges: Ranges) -> Plan:
        """That of a bucket, or with no ranges, of an engine of fixed shapes."""
        return next((plan for bucket, plan in self.entries if plan and bucket.ranges == ranges), None) or self.general()

    def replace(self, ranges: Ranges, plan: Plan | None) -> None:
        """Only before the first call."""
        self.entries = tuple((bucket, plan if bucket.ranges == ranges else old) for bucket, old in self.entries)
        self._general = self._general if ranges else plan

    def add(self, bucket: Bucket, plan: Plan | None) -> None:
        entries = [*self.entries, (bucket, plan)]
        if self.has_layers:  # Otherwise they come from a file, in order.
            order = self.ladder.seconds([known.ranges for known, _ in entries]).argsort(kind="stable")
            entries = [entries[index] for index in order]
        self.entries = tuple(entries)

    def is_complete(self) -> bool:
        """Whether buckets take every size, as far as a sample of them shows."""
        return bool(self.entries) and self.ladder.is_covered_by([bucket.ranges for bucket in self.buckets])

    def general(self) -> Plan:
        """The plan for the whole range. It holds the weights again, so it is loaded only if some call can need it."""
        with self._loading:
            if self._general is None:
                self._general = Plan.general(self.step, self.site.tensorrt, self.site.device, self.site.store)
            return self._general
