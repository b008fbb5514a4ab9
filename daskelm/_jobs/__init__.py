"""Whole jobs on files: all that the library offers the commands."""

from daskelm._files.csv.delimited import Dialect
from daskelm._files.reading import DataSpec
from daskelm._jobs.convert import ConvertJob
from daskelm._jobs.forecast import ForecastJob
from daskelm._jobs.models import EvaluateJob, describe_file, export_file, merge_files
from daskelm._jobs.predict import PredictJob
from daskelm._jobs.report import ReportJob
from daskelm._jobs.train import TrainJob
from daskelm._report.facts import Facts
from daskelm._rows.passes.progress import observed_by

__all__ = [
    "ConvertJob",
    "DataSpec",
    "Dialect",
    "EvaluateJob",
    "Facts",
    "ForecastJob",
    "PredictJob",
    "ReportJob",
    "TrainJob",
    "describe_file",
    "export_file",
    "merge_files",
    "observed_by",
]
