"""The name under which `with_incumbent` is still imported."""

from daskelm._model.metrics import with_incumbent

__all__ = ["with_incumbent"]
