"""The earlier home of `train_job`, which one test still imports from here."""

from daskelm._cli.actions import train_job

__all__ = ["train_job"]
