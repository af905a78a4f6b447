"""The `ascend-sfa` command."""

import signal
import sys

from ._native import _run_command


def main() -> int:
    # Python's handler only sets a flag, which native code never reads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _run_command(["ascend-sfa", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
