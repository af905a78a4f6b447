# Starts vllm and vllm-ascend, which must happen before a test module imports either.
import forking

forking.warm_up()
