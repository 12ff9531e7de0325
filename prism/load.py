"""Load testing: how many sessions a machine holds, and what a fault does to them."""

from prism.load_testing.files import save_comparison, save_report
from prism.load_testing.plan import LoadTestOptions
from prism.load_testing.report import Report, read_report
from prism.load_testing.tester import LoadTest

__all__ = ["LoadTest", "LoadTestOptions", "Report", "read_report", "save_comparison", "save_report"]
