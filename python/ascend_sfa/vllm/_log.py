"""The plugin's logger."""

from vllm.logger import init_logger

# vLLM's handlers serve only the loggers under its own name.
logger = init_logger("vllm.ascend_sfa")
