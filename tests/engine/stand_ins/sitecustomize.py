"""Python imports this in every process that has its folder on the path, so vLLM's children get it too."""

import cpu_npu

cpu_npu.install()
