"""Metadata builders that take their tables and slots from the planner.

Each subclasses the stock builder, because the runner tests for that, and leaves verified steps to it.
"""

from typing import Any

from vllm_ascend.attention.context_parallel.sfa_cp import (
    AscendSFADCPMetadata,
    AscendSFADCPMetadataBuilder,
    AscendSFAPCPDCPMetadataBuilder,
    DCPContext,
)
from vllm_ascend.attention.indexer import AscendSFAIndexerMetadata, AscendSFAIndexerMetadataBuilder
from vllm_ascend.ops.rotary_embedding import get_cos_and_sin_mla

from ._engine import Engine
from ._fields import DeviceFields


class _PlannedBuilder:
    kernel_block_size: int
    use_pcp: bool
    use_rope: bool

    def __init__(self, spec: Any, layer_names: list[str], config: Any, *args: Any, **kwargs: Any) -> None:
        stock: Any = super()
        stock.__init__(spec, layer_names, config, *args, **kwargs)
        self._engine = Engine.of(config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, *args: Any, **kwargs: Any) -> Any:
        fields = self._engine.step.fields if self._engine else None
        if fields is None:
            stock: Any = super()
            return stock.build(common_prefix_len, common_attn_metadata, *args, **kwargs)
        return self._from_plan(common_attn_metadata, fields)

    def _from_plan(self, common: Any, fields: DeviceFields) -> Any:
        raise NotImplementedError

    def _shared_fields(self, common: Any, fields: DeviceFields) -> dict[str, Any]:
        """What the attention's and the indexer's metadata both hold."""
        rows, tokens = common.num_reqs, common.num_input_tokens
        cos, sin = get_cos_and_sin_mla(common.positions[:tokens], use_cache=True, use_rope=self.use_rope)
        return {
            "num_actual_tokens": common.num_actual_tokens,
            # In a step of decodes alone, vllm-ascend counts the padding rows but not their tokens.
            "num_decode_tokens": fields.num_decode_tokens
            if fields.num_prefills
            else common.num_actual_tokens,
            "seq_lens": common.seq_lens[:rows],
            "query_start_loc": common.query_start_loc[: rows + 1],
            "cum_query_lens": common.query_start_loc[1 : rows + 1],
            "block_table": fields.arrays.get("indexer_block_table"),
            "block_size": self.kernel_block_size,
            "uses_pcp_sharded_layout": self.use_pcp,
            "cos": cos,
            "sin": sin,
        }


class _AttentionBuilder(_PlannedBuilder):
    attn_mask_builder: Any
    model_config: Any

    def _from_plan(self, common: Any, fields: DeviceFields) -> Any:
        index_slots = fields.arrays["indexer_slot_mapping"]
        metadata = AscendSFADCPMetadata(
            **self._shared_fields(common, fields),
            num_input_tokens=common.num_input_tokens,
            num_decodes=fields.num_decodes if fields.num_prefills else common.num_reqs,
            num_prefills=fields.num_prefills,
            pcp_has_global_prefill=self.use_pcp and fields.num_prefills > 0,
            slot_mapping=index_slots,
            pcp_slot_mapping=index_slots,
            seq_lens_cpu=common.seq_lens_cpu[: common.num_reqs],
            positions=common.positions[: common.num_input_tokens],
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            head_dim=self.model_config.get_head_size(),
            attn_mask=self.attn_mask_builder.get_attention_mask(common.causal, self.model_config),
            attn_state=common.attn_state,
            dcp_context=DCPContext(
                slot_mapping=common.slot_mapping,
                block_table=fields.arrays.get("block_table"),
                seq_lens=fields.arrays["dcp_seq_lens"],
                kv_gather_block_ids=fields.arrays.get("kv_gather_block_ids"),
                kv_gather_block_table=fields.arrays.get("kv_gather_block_table"),
            ),
        )
        if metadata.pcp_has_global_prefill:
            metadata.slot_mapping = fields.arrays["kv_write_slots"]
            metadata.pcp_prolog_local_slots = fields.arrays["local_write_slots"]
            metadata.pcp_prolog_global_slots = metadata.slot_mapping[fields.num_decode_tokens :]
        return metadata


class DcpBuilder(_AttentionBuilder, AscendSFADCPMetadataBuilder):
    """The attention's metadata under DCP alone."""


class PcpDcpBuilder(_AttentionBuilder, AscendSFAPCPDCPMetadataBuilder):
    """The attention's metadata under PCP and DCP."""


class IndexerBuilder(_PlannedBuilder, AscendSFAIndexerMetadataBuilder):
    """The metadata of the indexer cache under DCP."""

    def __init__(self, spec: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(spec, *args, **kwargs)
        # Without this flag, the stock code gives the main cache's slots, which are those of a sharded cache.
        self.use_dcp = spec.sfa_dcp_replicated_indexer_size > 1

    def _from_plan(self, common: Any, fields: DeviceFields) -> Any:
        shared = self._shared_fields(common, fields)
        write_pages = fields.arrays["indexer_write_pages"]
        if self.use_pcp and not fields.num_prefills:
            write_pages = write_pages[: common.num_actual_tokens]
        return AscendSFAIndexerMetadata(
            **shared,
            slot_mapping=fields.arrays["indexer_slot_mapping"],
            cache_scatter_indices=write_pages,
            actual_seq_lengths_query=shared["cum_query_lens"],
            actual_seq_lengths_key=shared["seq_lens"],
        )
