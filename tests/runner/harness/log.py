"""Collects the plugin's log lines."""

import logging
from contextlib import contextmanager


@contextmanager
def plugin_log():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("vllm.ascend_sfa")
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
