"""Shows how far a load has come: as a bar on a terminal, and elsewhere as a few lines in the log."""

import logging
import sys
import time

from tqdm import tqdm

logger = logging.getLogger(__name__)

# A load that ends sooner shows nothing.
QUIET_SECONDS = 2.0
_MOST_LINES = 10


class LoadProgress:
    """Counts layers, since the bytes that a rank reads are known only afterwards."""

    def __init__(self, layers: int, is_shown: bool) -> None:
        self._layers = layers
        self._started = time.monotonic()
        self._bytes = 0
        self._logged_at = self._started
        self._logged_layers = 0
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._logs = is_shown and not on_terminal
        self._bar = None
        if is_shown and on_terminal:
            self._bar = tqdm(
                total=layers, desc="Loading", unit="layer", delay=QUIET_SECONDS, dynamic_ncols=True
            )

    def add_bytes(self, count: int) -> None:
        self._bytes += count

    def show(self, loaded_layers: int) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(self._amount(), refresh=False)
            self._bar.update(loaded_layers - self._bar.n)
        elif self._logs and self._is_time_for_line(loaded_layers):
            logger.info("loaded %d of %d layers: %s", loaded_layers, self._layers, self._amount())
            self._logged_at = time.monotonic()
            self._logged_layers = loaded_layers

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _is_time_for_line(self, loaded_layers: int) -> bool:
        if loaded_layers == self._layers and self._logged_layers:
            return True
        is_further = (loaded_layers - self._logged_layers) * _MOST_LINES >= self._layers
        return is_further and time.monotonic() - self._logged_at >= QUIET_SECONDS

    def _amount(self) -> str:
        return f"{self._bytes / 2**30:.1f} GiB in {time.monotonic() - self._started:.0f} s"
