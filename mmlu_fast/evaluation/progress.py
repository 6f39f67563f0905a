"""The progress bar."""

import sys

from tqdm.auto import tqdm


class ProgressBar:
    """It appears with the first tokens, after any bar of transformers' own."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def show(self, done: int, total: int, unit: str = "tokens") -> None:
        if self._bar is None:
            interval = 0.2 if sys.stderr.isatty() else 5
            scaled = unit == "tokens"
            self._bar = tqdm(total=total, mininterval=interval, unit=f" {unit}", unit_scale=scaled, smoothing=0.05)
        self._bar.total = total
        self._bar.update(done - self._bar.n)

    def note(self, line: str) -> None:
        tqdm.write(line, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
