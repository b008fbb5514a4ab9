"""The *jobs* that do the commands' work, from files to files.

A job's constructor checks its options and its output's location, so that a mistake shows before a
cluster is started or any rows are read. Its `run` then does the work.
"""

from daskelm._cli.jobs.data import ConvertJob
from daskelm._cli.jobs.forecast import BacktestJob, ForecastJob
from daskelm._cli.jobs.models import (
    EvaluateJob,
    ReportJob,
    describe_file,
    export_file,
    merge_files,
)
from daskelm._cli.jobs.predict import PredictJob
from daskelm._cli.jobs.train import TrainJob

__all__ = [
    "BacktestJob",
    "ConvertJob",
    "EvaluateJob",
    "ForecastJob",
    "PredictJob",
    "ReportJob",
    "TrainJob",
    "describe_file",
    "export_file",
    "merge_files",
]
