"""GLM-5.3-Flash. The runner's indexer selects, from one key for each pool of tokens, and we attend.

Its other layers have linear attention. Their state shares the cache's blocks, and vllm-ascend enlarges a
block to as many pages as hold one state.
"""

from math import lcm
from typing import Any

from vllm_ascend.utils import model_uses_kpool_indexer

MODEL_TYPE = "glm5_next_text"
MAX_PAGE_SIZE = 1024
"""The most tokens in a page that an NPU's attention takes."""


def is_active(config: Any) -> bool:
    return bool(model_uses_kpool_indexer(config.model_config))


def page_size(config: Any) -> int:
    """The tokens in a page of the cache as our layer reads it. A block is a whole number of them."""
    if config.parallel_config.decode_context_parallel_size > 1:
        # DCP deals tokens to its ranks a block at a time, and the layer deals no more than a page at a time.
        return int(config.cache_config.block_size)
    # vllm-ascend aligns its blocks to this, because an NPU's indexer takes keys by sixteens.
    return lcm(128, 16 * int(config.model_config.hf_text_config.index_kpool))
