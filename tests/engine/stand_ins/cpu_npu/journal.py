"""What this process has done, in order, for tests that ask which code ran and when."""

from collections import deque

# Bounded, because a server may run for long.
ENTRIES = deque(maxlen=100_000)


def note(*entry):
    ENTRIES.append(entry)


def take():
    entries = list(ENTRIES)
    ENTRIES.clear()
    return entries
