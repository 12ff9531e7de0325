"""Load testing: how many sessions a machine holds, and what a fault does to them."""

from prism.load.files import save_comparison, save_report
from prism.load.report import Report, read_report
from prism.load.tester import LoadTest

__all__ = ["LoadTest", "Report", "read_report", "save_comparison", "save_report"]
