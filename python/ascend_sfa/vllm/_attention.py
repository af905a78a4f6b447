"""vllm-ascend's attention layers with our core. Their projections, exchanges and cache writes stay."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from vllm_ascend.attention.context_parallel.sfa_cp import AscendSFADCPImpl
from vllm_ascend.attention.sfa_v1 import AscendSFAImpl, needs_pcp_kv_gather

from .._errors import Error
from .._types import Cache
from . import _modes, _shards
from ._engine import Engine
from ._stats import CALLS

_Stock: Any = AscendSFAImpl if TYPE_CHECKING else object


class _NativeCore(_Stock):
    """A target layer always runs our core, and an MTP layer always the stock one.

    A draft step's lengths are exact only on the device, where the planner cannot read them.
    """

    sfa_engine: Engine
    _held_sends: list[Callable[[], None]]

    @cached_property
    def _is_draft(self) -> bool:
        return _modes.is_draft_layer(self)

    def process_weights_after_loading(self, act_dtype: Any) -> None:
        super().process_weights_after_loading(act_dtype)
        if not self._is_draft and not hasattr(self, "sfa_engine"):
            config = self.vllm_config
            self.sfa_engine = Engine.of(config) or Engine(config, self.scale, self.W_UV.device)
            self.sfa_engine.layer_names.append(self.layer_name)
            if self.has_indexer and _shards.is_active(config):
                _shards.shard(self.indexer.k_cache)

    def forward(
        self, layer_name: str, hidden_states: Any, kv_cache: Any, attn_metadata: Any, output: Any = None
    ) -> Any:
        # vLLM's memory profile passes no metadata, and the stock code then skips the attention.
        if self._is_draft or attn_metadata is None:
            return super().forward(layer_name, hidden_states, kv_cache, attn_metadata, output)
        engine = self.sfa_engine
        if getattr(attn_metadata, "sfa_step", None) is not engine.step:
            raise Error(f"{layer_name} got the metadata of a step for which ascend-sfa holds no plan")
        engine.communicator.o_proj = self._parallel_o_proj
        self._held_sends = []
        output = super().forward(layer_name, hidden_states, kv_cache, attn_metadata, output)
        if check := engine.step.check:
            check.finish_layer(layer_name, attn_metadata, is_last=self.layer_name == engine.layer_names[-1])
        return output

    def _on_query_ready(self, ql_nope: Any, q_pe: Any, attn_metadata: Any) -> None:
        if self._is_draft:
            super()._on_query_ready(ql_nope, q_pe, attn_metadata)
        else:
            self._send(partial(self.sfa_engine.layer.send_queries, ql_nope, q_pe), attn_metadata)

    def _on_kv_cache_written(self, kv_cache: Any, attn_metadata: Any) -> None:
        if self._is_draft:
            super()._on_kv_cache_written(kv_cache, attn_metadata)
        else:
            self._send(partial(self.sfa_engine.layer.send_history, self._main_cache(kv_cache)), attn_metadata)

    def _send(self, start: Callable[[], None], attn_metadata: Any) -> None:
        """Starts collectives that travel while the indexer scores."""
        if not attn_metadata.num_actual_tokens:
            return
        if check := self.sfa_engine.step.check:
            start = partial(check.timed, "attend", start)
        if self._indexer_uses_other_groups(attn_metadata):
            # The history goes first, as the larger.
            self._held_sends.insert(0, start)
        else:
            start()

    def _indexer_uses_other_groups(self, attn_metadata: Any) -> bool:
        """The PCP group gathers its new keys, and the runner's own selection uses the DCP group."""
        if self.sfa_engine.runner_selects and self.sfa_engine.topology.pcp > 1:
            return True
        gathers_keys = needs_pcp_kv_gather(attn_metadata, self.is_pcp_decode_sharded)
        return bool(self.runtime_has_indexer and gathers_keys)

    def _start_held_sends(self) -> None:
        while self._held_sends:
            self._held_sends.pop(0)()

    def _prepare_indexer_metadata(self, indexer_metadata: Any, attn_metadata: Any) -> None:
        if not self._is_draft and attn_metadata.num_actual_tokens and not self.sfa_engine.runner_selects:
            indexer_metadata.topk_selector = self._select

    def _select(self, q: Any, weights: Any, indexer: Any, metadata: Any, q_scale: Any) -> Any:
        # An MTP layer may get this same metadata.
        metadata.topk_selector = None
        CALLS["select"] += 1
        self._start_held_sends()
        engine = self.sfa_engine
        cache = Cache(indexer=indexer.k_cache.kv_cache)
        ours = partial(engine.layer.select, q, weights, cache, q_scale=q_scale)
        if check := engine.step.check:
            return check.select(ours, q, weights, indexer, metadata, q_scale)
        return ours()

    def _prefetch_o_proj_before_attention(self, attn_metadata: Any) -> None:
        if not self._is_draft:
            self._start_held_sends()
            self._before_o_proj_weights()
        super()._prefetch_o_proj_before_attention(attn_metadata)

    def _before_o_proj_weights(self) -> None:
        """Without DCP they started long before."""

    def _execute_sparse_flash_attention_process(
        self, ql_nope: Any, q_pe: Any, kv_cache: Any, topk: Any, *args: Any, **kwargs: Any
    ) -> Any:
        stock = partial(
            super()._execute_sparse_flash_attention_process, ql_nope, q_pe, kv_cache, topk, *args, **kwargs
        )
        if self._is_draft:
            return stock()
        CALLS["attend"] += 1
        engine = self.sfa_engine
        if engine.runner_selects:
            topk = engine.dense_topk(topk)
        ours = partial(engine.layer.attention, ql_nope, q_pe, self._main_cache(kv_cache), topk)
        if check := engine.step.check:
            engine.communicator.wait_for_o_proj()
            return check.attend(ours, stock)
        # In a verified step, the stock attention has counted this.
        CALLS["stock_select"] += engine.runner_selects and not self.skip_topk
        return ours()

    def _main_cache(self, kv_cache: Any) -> Cache:
        if self.qk_rope_head_dim:
            return Cache(main=kv_cache[: 1 if self.uses_packed_sfa_main_cache else 2])
        rows = kv_cache[0]
        return Cache(main=(rows.view(-1, self.sfa_engine.topology.block_size, *rows.shape[2:]),))


class Impl(_NativeCore, AscendSFAImpl):
    """The attention layer without DCP."""


class DcpImpl(_NativeCore, AscendSFADCPImpl):
    """The attention layer under DCP."""

    def _before_o_proj_weights(self) -> None:
        # As in the stock layer, the weights follow the history and travel while the attention runs.
        if self._parallel_o_proj is not None and self._parallel_o_proj.uses_full_weight:
            self.sfa_engine.communicator.finish_started()

    @staticmethod
    def _has_pcp_prefill_for_o_proj(attn_metadata: Any) -> bool:
        # The stock test asks whether history is gathered. PCP ranks hold different rows in any prefill step,
        # and would otherwise sum them as if they were copies.
        return bool(AscendSFADCPImpl._has_prefill(attn_metadata))
