"""What the library raises and warns with. The CLI prints these without a traceback."""

import importlib
import warnings
from numbers import Integral
from types import ModuleType


class MMLUFastError(Exception):
    """A problem that the caller can fix; the message says how."""


class UsageError(MMLUFastError, ValueError):
    """An argument is out of range or does not go with another."""


class DataError(MMLUFastError, ValueError):
    """The questions cannot be found or read."""


class ModelError(MMLUFastError, ValueError):
    """The model or its tokenizer cannot be loaded or scored."""


class BudgetError(MMLUFastError, ValueError):
    """The run does not fit the memory that it may use."""


class ResultError(MMLUFastError, ValueError):
    """A result cannot be read, saved or compared."""


class RankError(MMLUFastError, RuntimeError):
    """Another process of a distributed run failed or stopped answering."""


class MissingExtraError(MMLUFastError, ImportError):
    """An optional dependency is not installed."""


class MMLUFastWarning(UserWarning):
    """The score stands, but may not mean what the caller expects."""


def warn(message: str) -> None:
    warnings.warn(message, MMLUFastWarning, stacklevel=3)


def check_count(name: str, value: object, least: int = 1) -> None:
    """None, or a whole number of at least `least`."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least):
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module.partition('.')[0]} ({error}). "
            f'In your clone of mmlu_fast, run: pip install ".[{extra}]"'
        ) from error
