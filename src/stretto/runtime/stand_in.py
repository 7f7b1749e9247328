"""Pickles of results from earlier releases name these classes by this path, so it must stay."""

from stretto.program.stand_in import Record, Row, StandIn

__all__ = ["Record", "Row", "StandIn"]
