"""vllm-ascend's attention layer with our core. Its projections, exchanges and cache writes stay."""

from typing import Any

from vllm_ascend.attention.context_parallel.sfa_cp import AscendSFADCPImpl
from vllm_ascend.attention.sfa_v1 import AscendSFAImpl

from .._types import Cache
from ._engine import Engine


class SelectingImpl(AscendSFAImpl):
    """Replaces selection, which is all that there is to divide at DCP = 1."""

    sfa_engine: Engine | None = None

    def process_weights_after_loading(self, act_dtype: Any) -> None:
        super().process_weights_after_loading(act_dtype)
        # A draft step's lengths are exact only on the device, so an MTP layer keeps the stock core.
        if self.sfa_engine is None and not self._is_mtp_layer:
            shared = Engine.of(self.vllm_config)
            self._first_of_stage = shared is None
            self.sfa_engine = shared or Engine(self.vllm_config, self.scale, self.W_UV.device)

    def _planned(self, attn_metadata: Any) -> Engine | None:
        """The engine, if it holds the plan of the step that this metadata describes."""
        return self.sfa_engine if getattr(attn_metadata, "sfa_planned", False) else None

    def _prepare_indexer_metadata(self, indexer_metadata: Any, attn_metadata: Any) -> None:
        # Layers share this object, so a stock layer must clear what the one before it set.
        indexer_metadata.topk_selector = self._select if self._planned(attn_metadata) else None

    def _select(self, q: Any, weights: Any, indexer: Any, _metadata: Any, _q_scale: Any) -> Any:
        assert self.sfa_engine is not None
        return self.sfa_engine.layer.select(q, weights, Cache(indexer=indexer.k_cache.kv_cache))

    # Like vllm-ascend under DCP, never keep two groups' collectives in flight: the PCP group gathers the
    # output projection's weights only after ours are queued.
    def _prefetch_o_proj_in_preprocess(self) -> None:
        pass

    def _prefetch_o_proj_before_attention(self, attn_metadata: Any) -> None:
        self._gather_o_proj_weights()

    def _gather_o_proj_weights(self) -> None:
        if self._parallel_o_proj is not None:
            self._parallel_o_proj.all_gather_weights()


class AttendingImpl(SelectingImpl, AscendSFADCPImpl):
    """Also replaces the history gather, the query gather, sparse attention and the merge."""

    @staticmethod
    def _has_pcp_prefill_for_o_proj(attn_metadata: Any) -> bool:
        # The stock test asks whether history is gathered. PCP ranks hold different rows in any prefill step,
        # and would otherwise sum them as if they were copies.
        return bool(AscendSFADCPImpl._has_prefill(attn_metadata))

    def _on_query_ready(self, ql_nope: Any, q_pe: Any, attn_metadata: Any) -> None:
        if not self._planned(attn_metadata):
            super()._on_query_ready(ql_nope, q_pe, attn_metadata)

    def _on_kv_cache_written(self, kv_cache: Any, attn_metadata: Any) -> None:
        if not self._planned(attn_metadata):
            super()._on_kv_cache_written(kv_cache, attn_metadata)

    def _prefetch_o_proj_before_attention(self, attn_metadata: Any) -> None:
        if not self._planned(attn_metadata):
            AscendSFADCPImpl._prefetch_o_proj_before_attention(self, attn_metadata)

    def _execute_sparse_flash_attention_process(
        self, ql_nope: Any, q_pe: Any, kv_cache: Any, topk: Any, attn_metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        engine = self._planned(attn_metadata)
        if engine is None:
            stock = super()._execute_sparse_flash_attention_process
            return stock(ql_nope, q_pe, kv_cache, topk, attn_metadata, *args, **kwargs)
        main = kv_cache[: 1 if self.uses_packed_sfa_main_cache else 2]
        # A shared selection is remapped already, unless it came from the pipeline stage before.
        if self._first_of_stage or not self.skip_topk:
            engine.layer.remap(topk)
        out = engine.layer.attend(ql_nope, q_pe, Cache(main=main), topk)
        engine.layer.merge(out)
        self._gather_o_proj_weights()
        return out
