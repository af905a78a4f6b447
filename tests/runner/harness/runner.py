"""One rank's model runner, cut down to attention: it drives the real classes in `execute_model`'s order."""

from dataclasses import astuple, dataclass
from types import SimpleNamespace

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.distributed import get_dcp_group, get_pcp_group
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.utils import AttentionGroup
from vllm_ascend.ops.rotary_embedding import set_cos_and_sin
from vllm_ascend.worker.v2.attn_utils import build_attn_state
from vllm_ascend.worker.v2.input_batch import AscendInputBatch, AscendInputBuffers
from vllm_ascend.worker.v2.model_states.default import AscendModelState
from vllm_ascend.worker.v2.pcp_manager import AscendPCPManager

from .block_tables import TorchBlockTables

CPU = torch.device("cpu")
EAGER, PIECEWISE, FULL = CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL


@dataclass
class Chunk:
    """The tokens that a step schedules for the request in slot `request` of the runner's state."""

    request: int
    computed: int
    scheduled: int
    prompt_len: int
    rejected: int = 0
    """Rejected drafts that the host still counts as computed."""

    @property
    def positions(self):
        return slice(self.computed, self.computed + self.scheduled)


class Runner:
    def __init__(self, config, model, blocks=64):
        self.config, self.layers = config, model.vllm_layers(config)
        scheduler, parallel = config.scheduler_config, config.parallel_config
        requests, tokens = scheduler.max_num_seqs, scheduler.max_num_batched_tokens
        set_cos_and_sin(config, requests, 1, config.model_config.dtype, CPU)

        indexers = [layer.impl.indexer.k_cache for layer in self.layers if layer.impl.runtime_has_indexer]
        self.owners = (
            {layer.layer_name: layer for layer in self.layers},
            {cache.prefix: cache for cache in indexers},
        )
        self.groups = self.attention_groups()
        for group, owners in zip(self.groups, self.owners, strict=True):
            layout = group.backend.get_runtime_shapes_and_dtypes(group.kv_cache_spec, blocks)
            for owner in owners.values():
                # A read of anything unwritten spoils the result.
                owner.kv_cache = tuple(
                    torch.full(s, torch.nan if d.is_floating_point else -1, dtype=d)
                    for s, d in zip(*layout, strict=True)
                )
        self.cache_config = SimpleNamespace(kv_cache_groups=[None])

        page, dcp = config.cache_config.block_size, get_dcp_group()
        self.block_span = page * dcp.world_size
        columns = -(-config.model_config.max_model_len // self.block_span)
        shard = dcp.world_size, dcp.rank_in_group, page
        self.tables = TorchBlockTables([page], requests, tokens, [columns], CPU, *shard)
        self.free_blocks = (np.random.default_rng(0).permutation(blocks - 1) + 1).tolist()
        self.buffers = AscendInputBuffers(requests, tokens, CPU)
        self.state = AscendModelState(config, torch.nn.Module(), None, CPU)
        self.pcp = None
        if (group := get_pcp_group()).world_size > 1:
            place = group.world_size, group.rank_in_group, CPU, parallel.pcp_shard_decode_requests
            self.pcp = self.state.pcp_manager = AscendPCPManager(
                *place, requests, tokens, self.tables, *shard
            )
            self.pcp.set_runner_state(config, None, self.buffers)

    @property
    def native(self):
        """The plugin's `ascend_sfa.Layer`."""
        return self.layers[0].impl.sfa_engine.layer

    def caches(self):
        return [tensor for owners in self.owners for owner in owners.values() for tensor in owner.kv_cache]

    def attention_groups(self, builders=None, layers=slice(None)):
        """The main and the indexer group, with the builders given or else those that the backends choose."""
        groups = []
        for kind, owners in enumerate(self.owners):
            names = list(owners)[layers]
            spec = owners[names[0]].get_kv_cache_config(self.config).spec
            groups.append(AttentionGroup(owners[names[0]].get_attn_backend(), names, spec, 0))
            if builders:
                groups[-1].metadata_builders = [builders[kind](spec, names, self.config, CPU)]
            else:
                groups[-1].create_metadata_builders(self.config, CPU)
        return groups

    def give_blocks(self, request, block_ids, overwrite):
        self.tables.append_block_ids(request, (block_ids,), overwrite=overwrite)
        self.tables.apply_staged_writes()

    def allocate(self, chunks):
        for chunk in chunks:
            held = self.tables.num_blocks.np[0, chunk.request]
            missing = -(-chunk.positions.stop // self.block_span) - held
            self.give_blocks(chunk.request, [self.free_blocks.pop() for _ in range(missing)], overwrite=False)

    def global_batch(self, chunks, mode=EAGER, padded_tokens=0):
        """The batch of `NPUModelRunner.prepare_inputs`. A token's id is its index in the unsplit batch."""
        slots, computed, scheduled, prompts, rejected = np.array(
            [astuple(c) for c in chunks], np.int32
        ).T.copy()
        count, tokens = len(chunks), int(scheduled.sum())
        padded = max(padded_tokens, tokens)
        # A full graph is filled up with requests of the same length.
        rows = padded // int(scheduled[0]) if mode == FULL else count
        lengths = np.pad(scheduled, (0, rows - count), mode="edge")
        starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        seq_lens = np.pad(computed + scheduled, (0, rows - count))
        host_seq_lens = np.pad(computed + rejected + scheduled, (0, rows - count))
        positions = np.concatenate([np.r_[chunk.positions] for chunk in chunks])
        prefilling = computed < prompts
        one_token_tail = prefilling & (scheduled == 1) & (computed > 0)
        if self.pcp and not self.pcp.shard_decode_requests:
            one_token_tail = None

        def staged(name, values, size):
            values = torch.from_numpy(np.pad(values, (0, size - len(values))))
            return getattr(self.buffers, name)[:size].copy_(values)

        return AscendInputBatch(
            req_ids=[str(slot) for slot in slots],
            num_reqs=count,
            num_reqs_after_padding=rows,
            idx_mapping=torch.from_numpy(slots),
            idx_mapping_np=slots.astype(np.intp),
            expanded_idx_mapping=torch.from_numpy(slots),
            expanded_local_pos=torch.zeros(count, dtype=torch.int32),
            num_scheduled_tokens=scheduled,
            num_tokens=tokens,
            num_tokens_after_padding=padded,
            num_draft_tokens=int((scheduled - 1)[~prefilling].sum()),
            num_draft_tokens_per_req=None,
            query_start_loc=staged("query_start_loc", starts, rows + 1),
            query_start_loc_np=starts,
            seq_lens=staged("seq_lens", seq_lens, rows),
            seq_lens_np=host_seq_lens,
            seq_lens_cpu_upper_bound=torch.from_numpy(host_seq_lens),
            dcp_local_seq_lens=None,
            num_computed_tokens_np=computed + rejected,
            prefill_len_np=prompts,
            num_computed_prefill_tokens_np=np.minimum(computed, prompts),
            is_prefilling_np=prefilling,
            prefill_runs_as_decode_np=one_token_tail,
            has_prefill=bool(prefilling.any()),
            decode_graph_eligible=not prefilling.any(),
            input_ids=staged("input_ids", np.arange(tokens), padded),
            positions=staged("positions", positions, padded),
            is_padding=torch.arange(padded) >= tokens,
            logits_indices=torch.from_numpy(starts[1 : count + 1] - 1),
            cu_num_logits=torch.arange(count + 1),
            cu_num_logits_np=np.arange(count + 1),
            has_structured_output_reqs=False,
            prompt_lens=None,
            attn_state=build_attn_state(
                self.config, seq_lens, count, scheduled, scheduled, kv_cache_config=None
            ),
        )

    def prepare_inputs(self, chunks, mode=EAGER, padded_tokens=0):
        """This rank's batch, block tables and slots. `padded_tokens` is the size of the graph, if any."""
        rows = padded_tokens // chunks[0].scheduled if mode == FULL else None
        graph = BatchExecutionDescriptor(mode, padded_tokens, rows, uniform_token_count=chunks[0].scheduled)
        # Where each PCP rank has its own decodes, the unsplit batch is padded for all their graphs.
        all_rows = self.pcp and self.pcp.get_global_graph_num_reqs(graph)
        batch = self.global_batch(chunks, mode, all_rows * chunks[0].scheduled if all_rows else padded_tokens)
        if not self.pcp:
            tables = self.tables.gather_block_tables(batch.idx_mapping, batch.num_reqs_after_padding)
            tokens = batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
            return batch, tables, self.tables.compute_slot_mappings(batch.idx_mapping, *tokens)
        batch = self.pcp.partition_batch(batch, graph)
        return batch, *self.pcp.prepare_attn(batch)

    def dummy_inputs(self, requests, tokens):
        """The inputs of a graph capture, a warm-up or an idle data-parallel rank."""
        batch = AscendInputBatch.make_dummy(requests, tokens, self.buffers)
        if self.pcp:
            batch = self.pcp.prepare_inputs_for_capture_or_profile(batch)
        source = self.pcp or self.tables
        return batch, source.get_dummy_block_tables(requests), source.get_dummy_slot_mappings(tokens)

    def metadata(self, inputs, mode=EAGER, groups=None, **options):
        batch, tables, slots = inputs
        groups = [groups or self.groups]
        return self.state.prepare_attn(batch, mode, tables, slots, groups, self.cache_config, **options)

    def forward(self, metadata, hidden, layers=slice(None)):
        """Runs each layer on its own input of `hidden`, [layers, local tokens, hidden]."""
        hidden = hidden.to(self.config.model_config.dtype)
        out = torch.zeros_like(hidden)
        with set_forward_context(metadata, self.config, num_tokens=hidden.shape[1]):
            for layer, x, y in zip(self.layers[layers], hidden, out, strict=True):
                layer.impl.forward(layer.layer_name, x, layer.kv_cache, metadata[layer.layer_name], y)
        return out

    def step(self, chunks, hidden, mode=EAGER, padded_tokens=0, captured=None):
        """Runs a step on the unsplit `hidden`. A replay passes the metadata that its graph `captured`."""
        self.allocate(chunks)
        inputs = self.prepare_inputs(chunks, mode, padded_tokens)
        metadata = self.metadata(inputs, mode)
        for built in (captured or {}).values():
            # A graph repeats this cast of the slots, which the stock layer otherwise keeps from its last run.
            vars(built).pop("kv_slots_i64", None)
        out = self.forward(captured or metadata, hidden[:, inputs[0].input_ids.long()])
        if self.pcp:
            out = torch.stack([self.pcp.restore_hidden_states(layer) for layer in out])
        return out[:, : hidden.shape[1]]
