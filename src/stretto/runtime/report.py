"""Pickles of reports from earlier releases name these classes by this path, so it must stay."""

from stretto.program.report import EngineReport, Fallback, Report

__all__ = ["EngineReport", "Fallback", "Report"]
