"""How a launcher meets Ctrl-C and SIGTERM."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    before = {
        number: signal.signal(number, lambda caught, frame: handler(caught))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, earlier_handler in before.items():
            signal.signal(number, earlier_handler)


def exit_on_signals() -> AbstractContextManager[None]:
    """They raise SystemExit, so that the launcher can tidy up."""
    return _handled_by(lambda number: sys.exit(128 + number))


@contextmanager
def signals_held() -> Iterator[None]:
    """They take effect when the block is over."""
    caught: list[int] = []
    try:
        with _handled_by(caught.append):
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])
