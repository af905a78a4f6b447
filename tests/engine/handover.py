"""A KV connector that lets one engine play a decode node, whose prompts come from a prefill node.

The engine computes a new prompt itself, and its blocks are then kept. When the same prompt comes again, those
blocks are delivered as a prefill node's would be, and the scheduler is left with the prompt's last token.
"""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

DECODE_NODE = {
    "kv_transfer_config": {
        "kv_connector": "Handover",
        "kv_connector_module_path": "handover",
        "kv_role": "kv_consumer",
    },
    "additional_config": {"scheduler_config": {"recompute_scheduler_enable": True}},
    "enable_prefix_caching": False,
}


@dataclass
class Deliveries(KVConnectorMetadata):
    by_request: dict[str, list[tuple[int, int]]]
    """The block ids to copy from and to."""


class Handover(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._num_blocks = kv_cache_config.num_blocks
        self._kept_blocks = {}
        self._due = {}
        self._delivered = set()

    # In the scheduler.

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if tuple(request.prompt_token_ids) not in self._kept_blocks:
            return 0, False
        return request.num_prompt_tokens - num_computed_tokens, True

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            kept = self._kept_blocks[tuple(request.prompt_token_ids)]
            self._due[request.request_id] = list(zip(kept, blocks.get_block_ids()[0], strict=False))

    def build_connector_meta(self, scheduler_output):
        due, self._due = self._due, {}
        return Deliveries(due)

    def request_finished_all_groups(self, request, block_ids):
        prompt = tuple(request.prompt_token_ids)
        keep = prompt not in self._kept_blocks
        if keep:
            self._kept_blocks[prompt] = block_ids[0]
        return keep, None

    # In each worker.

    def register_kv_caches(self, kv_caches):
        self._planes = [plane for planes in kv_caches.values() for plane in planes]

    def start_load_kv(self, forward_context, **kwargs):
        for request, copies in self._get_connector_metadata().by_request.items():
            for plane in self._planes:
                # Under DCP the indexer's cache has several pages to a block.
                blocks = plane.unflatten(0, (self._num_blocks, -1))
                for source, target in copies:
                    blocks[target] = blocks[source]
            self._delivered.add(request)

    def get_finished(self, finished_req_ids):
        delivered, self._delivered = self._delivered, set()
        return None, delivered

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        pass
