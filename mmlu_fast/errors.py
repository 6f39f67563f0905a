"""What the library raises and warns with. The CLI prints these without a traceback."""

import importlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from types import ModuleType


class MMLUFastError(Exception):
    """A problem that the caller can fix; the message says how."""


class UsageError(MMLUFastError, ValueError):
    """An argument is out of range or does not go with another."""


class DataError(MMLUFastError, ValueError):
    """The questions or the text cannot be found or read."""


class ModelError(MMLUFastError, ValueError):
    """The model or its tokenizer cannot be loaded or scored."""


class BudgetError(MMLUFastError, ValueError):
    """The run does not fit the memory that it may use."""


class ResultError(MMLUFastError, ValueError):
    """A result cannot be read, saved or compared."""


class KernelError(MMLUFastError, RuntimeError):
    """A back end that was asked for by name cannot build or launch its kernel on this machine."""


class RankError(MMLUFastError, RuntimeError):
    """Another process of a distributed run failed or stopped answering."""


class ServerError(MMLUFastError, RuntimeError):
    """A server cannot be reached, or does not give what the protocol needs."""


class MissingExtraError(MMLUFastError, ImportError):
    """An optional dependency is not installed."""


class MMLUFastWarning(UserWarning):
    """The score stands, but may not mean what the caller expects."""


# For each enclosing `recorded_warnings`: what it has seen, and whether it keeps that to itself.
_RECORDS: ContextVar[tuple[tuple[list[str], bool], ...]] = ContextVar("mmlu_fast_warnings", default=())


def warn(message: str) -> None:
    for record, silent in reversed(_RECORDS.get()):
        if message in record:
            return
        record.append(message)
        if silent:
            return
    warnings.warn(message, MMLUFastWarning, stacklevel=3)


@contextmanager
def recorded_warnings(already: Iterable[str] = (), *, silent: bool = False) -> Iterator[list[str]]:
    """Our warnings from within the block. Each is raised once, unless it was `already` or the block is `silent`."""
    record = list(already)
    token = _RECORDS.set((*_RECORDS.get(), (record, silent)))
    try:
        yield record
    finally:
        _RECORDS.reset(token)


@contextmanager
def said_of(subject: str) -> Iterator[None]:
    """Our errors and warnings from within the block begin with `subject`, such as "the reference"."""
    try:
        with recorded_warnings(silent=True) as messages:
            yield
    except MMLUFastError as error:
        raise type(error)(f"{subject}: {error}") from error
    for message in messages:
        warn(f"{subject}: {message}")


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
            f'In your clone of mmlu_fast, run: pip install -e ".[{extra}]"'
        ) from error
