"""The engine inside other tools. Each module is imported on first use, with what it depends on."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("lm_eval", "trainer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
