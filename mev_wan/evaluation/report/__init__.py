"""The report: statistics, and one page with its videos that needs no network."""

from mev_wan.evaluation.report.page import write_report

__all__ = ["write_report"]
