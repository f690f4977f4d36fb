"""Progress bars: a widget or a line that is redrawn where someone watches, and now and then a plain line in a log."""

import sys
import time
import warnings
from typing import Any, TextIO

LOG_INTERVAL = 30.0


def is_watched(stream: TextIO | None) -> bool:
    """Whether a line on the stream can be redrawn."""
    return type(stream).__module__.startswith("ipykernel") or bool(getattr(stream, "isatty", bool)())


def progress_bar(**options: Any) -> Any:
    """A tqdm bar whose rate is the average so far. A moving average would take each redraw for an item's time."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # text is fine, and the user never asked for tqdm
        from tqdm.auto import tqdm
    if is_watched(sys.stderr):
        return tqdm(smoothing=0, **options)

    class Logged(tqdm):  # type: ignore[type-arg]
        written_at = -LOG_INTERVAL

        def display(self, *_: Any, **__: Any) -> None:
            if self.disable or time.monotonic() >= self.written_at + LOG_INTERVAL:  # it is disabled as it closes
                self.written_at = time.monotonic()
                print(self, end="" if self.disable else "\n", file=sys.stderr, flush=True)

        def clear(self, *_: Any, **__: Any) -> None:
            """Does nothing, since a log has no line to wipe."""

    return Logged(smoothing=0, **options)
