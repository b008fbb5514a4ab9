"""Whole jobs on files: all that the library offers the commands."""

from daskelm._cli.jobs.convert import ConvertJob
from daskelm._cli.jobs.forecast import ForecastJob
from daskelm._cli.jobs.models import EvaluateJob, describe_file, export_file, merge_files
from daskelm._cli.jobs.predict import PredictJob
from daskelm._cli.jobs.report import ReportJob
from daskelm._cli.jobs.train import TrainJob
from daskelm._data.rows.progress import observed_by
from daskelm._io.files.csv_cells import Dialect
from daskelm._io.files.data_spec import DataSpec
from daskelm._io.report.facts import Facts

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
