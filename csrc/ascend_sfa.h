/* The C interface of ascend-sfa; docs/c-api.md introduces it.
 * Generated from src/capi by `cargo check --features bindgen`. Do not edit.
 *
 * - A pointer is null or valid for what its type and count describe. Null is refused where a value is needed.
 * - Zero a struct that has a `struct_size`, then set that to its sizeof, for outputs too. Zero means a field's
 *   default. Later versions add fields at the end.
 * - One thread uses a handle at a time. Destroy every handle that you create; destroying null does nothing.
 * - A function with `capacity` and `count` stores the number of items, and the items unless `out` is null.
 * - Callbacks must return normally: no exception and no longjmp.
 */

#ifndef ASCEND_SFA_H
#define ASCEND_SFA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Changes only when a program built against an earlier header would break.
#define SFA_ABI_VERSION 1

// Every member sends all of its bytes to every member.
#define SFA_PATTERN_ALL_GATHER 0

// All shares are of one size, and lie in the members' order.
#define SFA_PATTERN_ALL_TO_ALL 1

// Shares have any size, 0 included. Those sent may overlap.
#define SFA_PATTERN_UNEVEN 2

// Checks `kv_latent`, `k_rope` and `index_k`.
#define SFA_STAGE_EXCHANGE 0

// Shares the same tensors over the PCP group, and writes them into the caches.
#define SFA_STAGE_WRITE 1

// Computes `topk` from `index_q` and `index_weights`.
#define SFA_STAGE_SELECT 2

// Checks `topk`.
#define SFA_STAGE_REMAP 3

// Attends with `q_nope`, `q_rope` and `topk`, into `out`.
#define SFA_STAGE_ATTEND 4

// Checks `out`.
#define SFA_STAGE_MERGE 5

// Optional, between the write and the selection: starts gathering the main cache's history.
#define SFA_STAGE_SEND_HISTORY 6

// Optional, likewise: starts moving `q_nope` and `q_rope`, which must stay unchanged until they have attended.
#define SFA_STAGE_SEND_QUERIES 7

// A cache in the activation type.
#define SFA_CACHE_AUTO 0

// A cache in int8 with scales, in the vendor's layout.
#define SFA_CACHE_INT8 1

// Each request takes the route of least estimated time.
#define SFA_ROUTES_AUTO 0

#define SFA_ROUTES_LEAST_BYTES 1

// As in vllm-ascend, a step with any prefill gathers the history of every request.
#define SFA_ROUTES_GATHER 2

// Ranks with the same queries divide the indexer's work where that pays.
#define SFA_QUERY_SPLIT_AUTO 0

#define SFA_QUERY_SPLIT_ON 1

#define SFA_QUERY_SPLIT_OFF 2

// A TP group swaps heads for tokens where that pays.
#define SFA_TOKEN_SPLIT_AUTO 0

#define SFA_TOKEN_SPLIT_ON 1

#define SFA_TOKEN_SPLIT_OFF 2

#define SFA_DTYPE_BF16 0

#define SFA_DTYPE_F16 1

#define SFA_DTYPE_F32 2

#define SFA_DTYPE_I32 3

#define SFA_DTYPE_I8 4

// Keys and values that do not depend on TP, PCP, DCP, the interleave or the indexer shards.
#define SFA_KEYS_PORTABLE 1

// The caches include an MTP layer, so the last chunk of a hit is not loaded, and must be computed again.
#define SFA_KEYS_DRAFT_LAYERS 2

// Ranks with the same tokens and different heads.
#define SFA_AXIS_TP 0

// Ranks with the same heads and different prefill tokens.
#define SFA_AXIS_PCP 1

// Ranks that together hold one main KV cache.
#define SFA_AXIS_DCP 2

// The same place in each pipeline stage.
#define SFA_AXIS_PP 3

// The same place in each replica.
#define SFA_AXIS_DP 4

// All ranks of one pipeline stage.
#define SFA_AXIS_STAGE 5

// Ranks that together hold one indexer cache.
#define SFA_AXIS_INDEXER_SHARD 6

// Ranks of a pipeline stage that hold the same indexer shard.
#define SFA_AXIS_INDEXER_QUERY_SPLIT 7

// As `indexer_shards`: as many as `dcp`. Rust, Python and the program write that as 0, which here means 1.
#define SFA_INDEXER_SHARDS_DCP 4294967295

// The outcome of a call. Later versions may add failures.
enum SfaStatus
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    // It succeeded.
    SFA_STATUS_OK = 0,
    // An argument is wrong. Nothing was sent or written.
    SFA_STATUS_INVALID = 1,
    // The request is well formed, but this backend or version cannot serve it.
    SFA_STATUS_UNSUPPORTED = 2,
    // CANN or a device was not found.
    SFA_STATUS_UNAVAILABLE = 3,
    // A call into CANN failed.
    SFA_STATUS_DEVICE = 4,
    // A peer failed, disagreed or never came.
    SFA_STATUS_COLLECTIVE = 5,
    // Memory could not be reserved.
    SFA_STATUS_OUT_OF_MEMORY = 6,
    // A fault in the library. Destroy the handles that the call was given.
    SFA_STATUS_INTERNAL = 7,
    // The KV pool's store failed.
    SFA_STATUS_STORE = 8,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum SfaStatus SfaStatus;
#else
typedef int32_t SfaStatus;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// What computes, for one layer handle.
typedef struct SfaBackend SfaBackend;

// Memory of a layer's backend.
typedef struct SfaBuffer SfaBuffer;

// One rank's end of the collectives, for one layer handle.
typedef struct SfaComm SfaComm;

// Work captured on an NPU's stream.
typedef struct SfaGraph SfaGraph;

// Runs all the attention layers of a model on one rank.
typedef struct SfaLayer SfaLayer;

// A model's attention layers.
typedef struct SfaModel SfaModel;

// Plans steps for one rank.
typedef struct SfaPlanner SfaPlanner;

// A store of saved pages. Threads may share it.
typedef struct SfaStore SfaStore;

// A legal arrangement of ranks, and the paging of their caches. Any number of threads may read it.
typedef struct SfaTopology SfaTopology;

// How an NPU is used.
typedef struct SfaAscendOptions {
    size_t struct_size;
    // An `aclrtStream` of the calling thread's context. Both are borrowed and never destroyed, and must outlive
    // every handle made with them. By default the backend creates its own on `device`.
    void *stream;
    // The NPU's index. Not used with `stream`.
    uint32_t device;
    // The longest wait for the device; 120 s by default.
    uint32_t timeout_ms;
    // The CANN installation. By default the environment names it.
    const char *cann_home;
    // If not 0, a sharded indexer cache is gathered even where the indexer can return scores.
    uint32_t gather_index_keys;
    // If not 0, indexer shards merge their candidates even by 16-bit scores, which may select other keys.
    uint64_t merge_rounded_scores;
} SfaAscendOptions;

// What one rank exchanges with one member of its group, which may be itself. Offsets and sizes count bytes.
typedef struct SfaShare {
    size_t send_offset;
    size_t send_bytes;
    size_t recv_offset;
    size_t recv_bytes;
} SfaShare;

// One collective, as one member sees it. It is valid during the callback, and its buffers until `wait` returns.
typedef struct SfaCollective {
    size_t struct_size;
    // What it carries, for messages.
    const char *name;
    // The `SFA_AXIS_` of the group.
    uint32_t axis;
    // An `SFA_PATTERN_`. `shares` describes each of them in full.
    uint32_t pattern;
    // The number of members.
    size_t size;
    // This rank's place among them.
    size_t index;
    // In the backend's memory, as `recv` is.
    const void *send;
    void *recv;
    // One for each member, in the order of `sfa_topology_group`.
    const struct SfaShare *shares;
} SfaCollective;

// Collectives that the host program carries. Callbacks run on the thread of the layer's call,
// return 0 for success, must not call that layer, and must bound their own waits.
typedef struct SfaCommCallbacks {
    size_t struct_size;
    void *context;
    // Begins a collective, ordered after the backend's queued work.
    int32_t (*start)(void *context, const struct SfaCollective *collective);
    // Orders the backend's later work after the collective. May be null if `start` has done so.
    int32_t (*wait)(void *context, const struct SfaCollective *collective);
    // Hears that this rank has failed and will not join the others. May be null.
    void (*abort)(void *context, const char *cause);
    // How many collectives may be started and not yet waited for; 1 by default. Waits come in the order of the
    // starts. The collectives must run one after another in that order, even those of different groups.
    size_t max_in_flight;
} SfaCommCallbacks;

// A borrowed tensor in the backend's memory. With 0 axes it is absent.
typedef struct SfaTensor {
    // Aligned to the element. It must stay valid until the work queued on it has run.
    void *data;
    // An `SFA_DTYPE_`.
    uint32_t dtype;
    uint32_t axes;
    size_t shape[4];
    // In elements. All zero means dense.
    size_t strides[4];
} SfaTensor;

// One layer's tensors, with this rank's tokens in the order of its rows, and its own `H = heads / tp` heads.
// Rows past T are left alone. What a call does not use may be absent.
typedef struct SfaTensors {
    size_t struct_size;
    // [T,H,Dc]
    struct SfaTensor q_nope;
    // [T,H,Dr]; absent at rope width 0.
    struct SfaTensor q_rope;
    // [T,Dc]
    struct SfaTensor kv_latent;
    // [T,Dr]; absent at rope width 0.
    struct SfaTensor k_rope;
    // [T,Hi,Di]. The three indexer tensors are absent in a layer that reuses an earlier one's top-k.
    struct SfaTensor index_q;
    // [T,Di], or for pooled keys [T,2*Di]: each token's key, then its gate.
    struct SfaTensor index_k;
    // [T,Hi]
    struct SfaTensor index_weights;
    // int32 [T,K+P-1]: an output with an indexer. Without, it holds the selection to attend to.
    struct SfaTensor topk;
    // [T,H,Dc]: the output.
    struct SfaTensor out;
    // f16 [T,Hi]. If present, `index_q` is int8 already, and each head stands for its values times its scale.
    struct SfaTensor index_q_scale;
} SfaTensors;

// One layer's paged caches on one rank. `sfa_layer_cache_layout` gives their types and shapes.
typedef struct SfaCache {
    size_t struct_size;
    // The latent and the rope cache. The second is absent at rope width 0 and with int8, whose rows are packed.
    struct SfaTensor main[2];
    // The indexer's keys, and with int8 their scales. A layer without an indexer needs neither.
    struct SfaTensor index[2];
    // With pooled index keys, in a layer that has an indexer and writes its caches: the tokens of unfinished pools.
    struct SfaTensor index_tail;
} SfaCache;

// The sizes of one attention layer, before any split. There are no defaults.
typedef struct SfaShape {
    size_t struct_size;
    // H, over all TP ranks.
    size_t heads;
    // Dc, `kv_lora_rank`.
    size_t latent_dim;
    // Dr, `qk_rope_head_dim`. May be 0.
    size_t rope_dim;
    // Hi. Every rank has all indexer heads.
    size_t index_heads;
    // Di.
    size_t index_dim;
    // K.
    size_t topk;
    // The factor on attention logits.
    float scale;
} SfaShape;

// The largest step that buffers are sized for.
typedef struct SfaLimits {
    size_t struct_size;
    // The scheduler's token budget for a step.
    size_t max_tokens;
    // The most requests in a step, padding ones included.
    size_t max_requests;
    // The longest request.
    size_t max_model_len;
    // The most draft tokens of a request in a step.
    size_t speculative_tokens;
    // The block ids that the caches hold, so that a larger one is refused when planning. By default unknown.
    size_t num_blocks;
} SfaLimits;

// Everything that the ranks of a pipeline stage must agree on.
typedef struct SfaLayerConfig {
    size_t struct_size;
    const struct SfaShape *shape;
    const struct SfaLimits *limits;
    // The `SFA_DTYPE_` of activations: bf16, f16 or f32.
    uint32_t dtype;
    // The `SFA_CACHE_` format of the main cache.
    uint32_t kv_cache;
    // The `SFA_CACHE_` format of the indexer cache.
    uint32_t index_cache;
    // An `SFA_ROUTES_`.
    uint32_t routes;
    // An `SFA_QUERY_SPLIT_`.
    uint32_t query_split;
    // If not 0, the host program exchanges new tokens and writes both caches itself.
    uint32_t host_writes_cache;
    // Figures that replace their parts of the time model, unless 0.
    double link_gb_per_s;
    double collective_latency_us;
    double indexer_tflops;
    // The most workspace that a rank may hold. By default 512 MiB, and under DCP room to gather the longest request.
    size_t workspace_bytes;
    // The time model: "a2", "a3" or the path of a calibration file. By default the NPU's, or A3's.
    const char *hardware;
    // An `SFA_TOKEN_SPLIT_`.
    uint32_t token_split;
    // If not 0, a request's output bits do not depend on the rest of the batch.
    uint32_t batch_invariant;
    // If not 0, the ranks do not compare their batches in each step.
    uint64_t skip_step_checks;
    // P, the consecutive tokens that share one indexer key. By default 1.
    size_t index_pool;
} SfaLayerConfig;

// A layer's work so far.
typedef struct SfaUsage {
    size_t struct_size;
    // Bytes from other ranks.
    uint64_t recv_bytes;
    uint64_t collectives;
    // Query-key pairs that the indexer has scored.
    uint64_t scored_pairs;
    // The workspace that it holds now.
    size_t workspace_bytes;
} SfaUsage;

// A list in the planner's buffer. `data` is null if the list is absent.
typedef struct SfaList {
    const int32_t *data;
    size_t len;
} SfaList;

// A row-major block table in the planner's buffer. `data` is null if the table is absent.
typedef struct SfaTable {
    const int32_t *data;
    size_t rows;
    size_t columns;
} SfaTable;

// What a model runner needs on one rank for one step, in vllm-ascend's layouts.
//
// With `N` padded tokens, entry `p * N + j` of *gathered order* is token `j` of PCP rank `p`. *Write order* is
// the same without the repeats of leading decodes. A slot of -1 is not written.
typedef struct SfaMetadata {
    size_t struct_size;
    // The buffer that holds every list below, each on a 32-byte boundary. Its address never changes.
    struct SfaList words;
    // Whether each decode has one PCP owner: with PCP and no DCP.
    bool decode_sharded;
    // For each request of the batch, 1 if it runs as a prefill.
    struct SfaList runs_as_prefill;
    // `N`: the largest token count of any PCP rank.
    size_t padded_num_tokens;
    // Gathered order: each entry's token in the unsplit batch, or 0 for padding. Absent without PCP.
    struct SfaList padded_gather_idx;
    // Gathered order: 0 for padding and for copies of a replicated token, else 1. Absent without PCP.
    struct SfaList gathered_write_mask;
    // For each token of the unsplit batch, its entry in gathered order. Absent without PCP.
    struct SfaList hidden_restore_idx;
    // This rank's tokens, without padding.
    size_t num_tokens;
    // Each row's request.
    struct SfaList row_request;
    // Each row's first position.
    struct SfaList row_start_pos;
    // Where each row's tokens start, and where the last ends.
    struct SfaList query_start_loc;
    // The keys that each row's last token sees.
    struct SfaList seq_lens;
    // How many of those this rank holds. Absent without DCP.
    struct SfaList dcp_seq_lens;
    // The position of each of the `N` tokens, 0 for padding.
    struct SfaList positions;
    // The rows before the first prefill row.
    size_t num_decodes;
    // Their tokens.
    size_t num_decode_tokens;
    // All later rows.
    size_t num_prefills;
    // Each row's pages in this rank's main cache.
    struct SfaTable block_table;
    // Each row's pages in this rank's indexer cache.
    struct SfaTable indexer_block_table;
    // The blocks that upstream gathers, ascending. Only in a prefill step under DCP.
    struct SfaList kv_gather_block_ids;
    // Each row's pages in the result of that gather.
    struct SfaTable kv_gather_block_table;
    // Main-cache slots in gathered order.
    struct SfaList slot_mapping;
    // Main-cache slots in write order.
    struct SfaList kv_write_slots;
    // Main-cache slots of this rank's own tokens. Absent unless PCP ranks exchange new KV.
    struct SfaList local_write_slots;
    // Indexer slots: in gathered order with an exchange, else of this rank's tokens.
    struct SfaList indexer_slot_mapping;
    // Indexer slots in write order.
    struct SfaList indexer_write_slots;
} SfaMetadata;

// One request's share of a step: `num_scheduled` positions from `num_computed` on.
typedef struct SfaRequest {
    size_t num_computed;
    // Drafts included. May be 0.
    size_t num_scheduled;
    size_t prompt_len;
    // Its blocks in order. Spare ones may follow.
    const int32_t *block_ids;
    size_t num_block_ids;
    // If not 0, the `num_scheduled` tokens only fill space: they are not written, see no keys and give zeros.
    uint32_t is_padding;
} SfaRequest;

// The padded shape of a captured step, and so the graph's key. Steps of one shape can replay one graph.
typedef struct SfaGraphShape {
    // The most rows on a PCP rank.
    size_t requests;
    // The tokens on each PCP rank, padding included.
    size_t tokens;
    // The longest request.
    size_t context;
} SfaGraphShape;

// Consecutive tokens of one request, on one PCP rank.
typedef struct SfaRow {
    // The request's place in the batch.
    size_t request;
    size_t start_pos;
    size_t len;
} SfaRow;

// One PCP rank's rows, in the order of its tokens.
typedef struct SfaRowList {
    const struct SfaRow *rows;
    size_t num_rows;
} SfaRowList;

// The global batch of one step. Every rank of a pipeline stage plans from the same one.
typedef struct SfaBatch {
    size_t struct_size;
    const struct SfaRequest *requests;
    size_t num_requests;
    // The shape to pad to for capture or replay. By default the step is eager.
    struct SfaGraphShape graph;
    // Pads every PCP rank of an eager step to one token count, at least this. By default none is padded.
    size_t padded_tokens;
    // A model runner's own split, a list for each PCP rank. By default the split is vllm-ascend's.
    const struct SfaRowList *split;
} SfaBatch;

// How to reach a Mooncake store. Null and zero ask for the defaults.
typedef struct SfaMooncakeOptions {
    size_t struct_size;
    // "HOST:PORT", or "etcd://HOST:PORT;HOST:PORT...". Required.
    const char *master;
    // The name by which other clients reach this one. Default "127.0.0.1".
    const char *local_host;
    // Default "tcp". vllm-ascend lends its memory over "ascend".
    const char *protocol;
    // Default "P2PHANDSHAKE".
    const char *metadata_server;
    // vllm-ascend's `tenant_id`. Any but "default" is refused, since Mooncake's C interface has no other.
    const char *tenant;
    // The NPU of the "ascend" transport. By default it is the calling thread's.
    const uint32_t *npu;
    // The memory that this client lends to the store.
    size_t lent_bytes;
    // The memory through which values on disk are read. Default 128 MiB.
    size_t buffer_bytes;
    // The longest wait for one batch. Default 10 s.
    uint32_t timeout_ms;
} SfaMooncakeOptions;

// A request's prefix, and where this rank keeps it.
// A chunk is `block_size * dcp` tokens, or `block_size` with `SFA_KEYS_PORTABLE`.
typedef struct SfaPrefix {
    size_t struct_size;
    // The model's name or path.
    const char *model;
    // For layerwise keys, the model's layers over all pipeline stages; else 0.
    size_t layerwise_layers;
    size_t prompt_tokens;
    // A chained hash of `hash_bytes` for each whole chunk of the prompt, one after another.
    const uint8_t *hashes;
    size_t hash_bytes;
    // The positions to save or load, rounded down to chunks. A lookup reads neither these nor later fields.
    size_t start;
    size_t end;
    // The request's blocks, one for each `block_size * dcp` tokens.
    const int32_t *block_ids;
    size_t num_blocks;
    // The caches of the stage's layers, in order.
    const struct SfaCache *const *caches;
    size_t num_caches;
    // The number of the first of those layers in the whole model. Only layerwise keys name it.
    size_t first_layer;
} SfaPrefix;

// How far a lookup or a load got.
typedef struct SfaPoolResult {
    size_t struct_size;
    // A lookup's hit, which is the `end` to load. After a load, the leading tokens that every rank of the stage has.
    size_t tokens;
    // The key at which this rank stopped and why, as a C string. It is empty if there is none.
    char miss[512];
} SfaPoolResult;

// The sizes of a topology. Each is 1 by default, unless it says otherwise.
typedef struct SfaTopologySizes {
    size_t struct_size;
    size_t tp;
    size_t pcp;
    // With PCP: 1, `pcp` or `tp * pcp`. Without: a divisor of `tp`.
    size_t dcp;
    size_t pp;
    size_t dp;
    // The tokens in a cache page; 128 by default. One block id stands for `block_size * dcp` positions.
    size_t block_size;
    // How many consecutive positions stay on one shard; `block_size` by default.
    size_t interleave;
    // How many ranks share one indexer cache: a divisor of `dcp`, or `SFA_INDEXER_SHARDS_DCP`.
    size_t indexer_shards;
} SfaTopologySizes;

// Where one rank stands on each axis.
typedef struct SfaCoordinates {
    size_t struct_size;
    size_t tp;
    size_t pcp;
    size_t dcp;
    size_t pp;
    size_t dp;
    size_t indexer_shard;
} SfaCoordinates;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *sfa_version(void);

// The library's `SFA_ABI_VERSION`. Call nothing else if it differs from the header's.
uint32_t sfa_abi_version(void);

// The message of this thread's latest failure, or "". It is valid until the thread's next failure.
const char *sfa_last_error(void);

// The fast backend in host memory. 0 threads means one for each core.
SfaStatus sfa_backend_cpu(size_t threads, struct SfaBackend **out);

// The slow backend in host memory that defines the results.
SfaStatus sfa_backend_reference(struct SfaBackend **out);

// The backend for Atlas A2 and A3. Its tensors are in device memory, and its work is queued on its stream.
SfaStatus sfa_backend_ascend(const struct SfaAscendOptions *options, struct SfaBackend **out);

void sfa_backend_destroy(struct SfaBackend *backend);

// What it runs on, for reports; "" for null. The text lasts as long as the handle.
const char *sfa_backend_describe(const struct SfaBackend *backend);

// Queues later work on another stream of the borrowed context, which the caller has ordered after the old one.
SfaStatus sfa_backend_set_stream(const struct SfaBackend *backend,
                                 void *stream);

// Calls `work`, and records what it queues on the backend's stream without running it. `work` returns 0 for
// success. Run the same work once before, and call `sfa_layer_load` outside it.
SfaStatus sfa_graph_capture(const struct SfaBackend *backend,
                            int32_t (*work)(void *context),
                            void *context,
                            struct SfaGraph **out);

// Queues the captured work again. Load a step of the same `SfaGraphShape` first.
SfaStatus sfa_graph_replay(const struct SfaGraph *graph);

void sfa_graph_destroy(struct SfaGraph *graph);

// Creates the communicators of one pipeline stage in rank order, for a thread each and for host memory.
// `count` must be `tp * pcp`. A wait ends after `timeout_ms`, or 120 s if that is 0.
SfaStatus sfa_comm_local(const struct SfaTopology *topology,
                         uint32_t timeout_ms,
                         struct SfaComm **out,
                         size_t count);

// Joins `rank` to its groups over HCCL, on the backend's stream. Every rank of the stage must call it.
//
// `broadcast` is called once for each `SFA_AXIS_` of `sfa_topology_collective_axes`, and returns 0 for success.
// It must copy `bytes` bytes of host memory at `data` from rank `root` to the other members of that group.
SfaStatus sfa_comm_hccl(const struct SfaBackend *backend,
                        const struct SfaTopology *topology,
                        size_t rank,
                        int32_t (*broadcast)(void *context,
                                             uint32_t axis,
                                             size_t root,
                                             void *data,
                                             size_t bytes),
                        void *context,
                        struct SfaComm **out);

// A communicator over the host program's own transport. `context` must outlive the layer that takes it.
SfaStatus sfa_comm_callbacks(const struct SfaCommCallbacks *callbacks, struct SfaComm **out);

void sfa_comm_destroy(struct SfaComm *comm);

// Runs one layer of the active step. Every rank of the pipeline stage must call it, even one without tokens.
// On an NPU it only queues the work.
SfaStatus sfa_layer_forward(struct SfaLayer *layer,
                            const struct SfaTensors *tensors,
                            const struct SfaCache *cache);

// Runs one `SFA_STAGE_` of `sfa_layer_forward`, for a program that does other work between them.
SfaStatus sfa_layer_stage(struct SfaLayer *layer,
                          uint32_t stage,
                          const struct SfaTensors *tensors,
                          const struct SfaCache *cache);

// Creates the layer of `rank`. It keeps no pointer to any argument. Once the arguments have passed their
// checks it takes over what `backend` and `comm` hold, even if the backend then refuses the layer.
SfaStatus sfa_layer_create(const struct SfaTopology *topology,
                           const struct SfaLayerConfig *config,
                           size_t rank,
                           struct SfaBackend *backend,
                           struct SfaComm *comm,
                           struct SfaLayer **out);

void sfa_layer_destroy(struct SfaLayer *layer);

// Sets aside the workspace and the operators' scratch for every step within the limits.
SfaStatus sfa_layer_reserve(struct SfaLayer *layer);

// Picks the routes of the planner's step, uploads its lists and makes it the active step. Call it once a step.
// `draft` is 0, or up to `speculative_tokens` for a draft step that is planned before the earlier ones have run.
SfaStatus sfa_layer_load(struct SfaLayer *layer,
                         const struct SfaPlanner *planner,
                         size_t draft);

// Makes a loaded step the active one.
SfaStatus sfa_layer_use_draft(struct SfaLayer *layer, size_t draft);

// Waits for queued work, within the backend's time-out.
SfaStatus sfa_layer_synchronize(struct SfaLayer *layer);

// Tells the other ranks, where the communicator can, that this one has failed and will not join them.
SfaStatus sfa_layer_abort(struct SfaLayer *layer, const char *cause);

SfaStatus sfa_layer_usage(const struct SfaLayer *layer, struct SfaUsage *out);

// Describes the dense caches for `blocks` block ids. The caller then sets each `data`.
SfaStatus sfa_layer_cache_layout(const struct SfaLayer *layer, size_t blocks, struct SfaCache *out);

// Allocates memory of the layer's backend, with unspecified contents. Destroy it before the layer.
SfaStatus sfa_buffer_create(struct SfaLayer *layer, size_t bytes, struct SfaBuffer **out);

// Waits for queued work, then frees the memory.
void sfa_buffer_destroy(struct SfaBuffer *buffer);

// Its address, aligned to 64 bytes; null for null.
void *sfa_buffer_data(const struct SfaBuffer *buffer);

// Queues a copy from the host into the backend's memory. `source` is free again on return.
SfaStatus sfa_layer_upload(struct SfaLayer *layer, void *target, const void *source, size_t bytes);

// Waits for queued work, then copies from the backend's memory to the host. A failure leaves `target` alone.
SfaStatus sfa_layer_download(struct SfaLayer *layer, void *target, const void *source, size_t bytes);

// Builds the metadata of the planned step. Its lists are valid until the next such call on this planner.
// A program that runs an `SfaLayer` does not need them.
SfaStatus sfa_planner_metadata(struct SfaPlanner *planner, struct SfaMetadata *out);

// A model by name, such as "deepseek-v3.2" or "glm-5".
SfaStatus sfa_model_named(const char *name, struct SfaModel **out);

// A model from the text of its `config.json`.
SfaStatus sfa_model_from_json(const char *json, struct SfaModel **out);

// What its `config.json` has that may mean another attention than the layer's, a line each; "" for nothing and
// for null. Show it to the user. The text lasts as long as the handle.
const char *sfa_model_warnings(const struct SfaModel *model);

void sfa_model_destroy(struct SfaModel *model);

// Refuses a model with pooled index keys, which its shape alone does not describe.
SfaStatus sfa_model_shape(const struct SfaModel *model, struct SfaShape *out);

// The shape of any model, and the `index_pool` for its `SfaLayerConfig`.
SfaStatus sfa_model_shape_and_pool(const struct SfaModel *model, struct SfaShape *out, size_t *index_pool);

// Lists, for each sparse attention layer, whether it has an indexer. The others reuse the latest top-k.
SfaStatus sfa_model_indexer_layers(const struct SfaModel *model, bool *out, size_t capacity, size_t *count);

// Reserves the buffers for any step within `limits`.
SfaStatus sfa_planner_create(const struct SfaTopology *topology,
                             const struct SfaLimits *limits,
                             size_t rank,
                             struct SfaPlanner **out);

void sfa_planner_destroy(struct SfaPlanner *planner);

// Plans a step. It keeps no pointer into `batch`. After a failure the planner holds the empty step.
SfaStatus sfa_planner_plan(struct SfaPlanner *planner, const struct SfaBatch *batch);

// T: the tokens that this rank's layer takes, with the padding of a captured or padded step.
SfaStatus sfa_planner_num_tokens(const struct SfaPlanner *planner, size_t *out);

// Lists the rows of a PCP rank, in the order of its tokens.
SfaStatus sfa_planner_rows(const struct SfaPlanner *planner,
                           size_t pcp_rank,
                           struct SfaRow *out,
                           size_t capacity,
                           size_t *count);

// Creates an empty store in this process's memory.
SfaStatus sfa_store_memory(struct SfaStore **out);

// Connects over TCP to the Mooncake master at "HOST:PORT", and lends it `lent_bytes` of memory.
// `local_host`, by which other clients reach this one, may be null for 127.0.0.1. `timeout_ms` bounds each batch.
SfaStatus sfa_store_mooncake(const char *master,
                             const char *local_host,
                             size_t lent_bytes,
                             uint32_t timeout_ms,
                             struct SfaStore **out);

// Connects to a Mooncake store over any of its transports.
SfaStatus sfa_store_mooncake_with(const struct SfaMooncakeOptions *options, struct SfaStore **out);

void sfa_store_destroy(struct SfaStore *store);

// Stores the tokens of the leading chunks whose keys all exist, for the layer's layout. A store that fails is a miss.
SfaStatus sfa_pool_lookup(const struct SfaLayer *layer,
                          const struct SfaStore *store,
                          const struct SfaPrefix *prefix,
                          size_t *hit_tokens);

// `sfa_pool_lookup` under `keys`, which is 0 or `SFA_KEYS` values joined by `|`. It also says what ended the hit.
SfaStatus sfa_pool_lookup_with(const struct SfaLayer *layer,
                               const struct SfaStore *store,
                               const struct SfaPrefix *prefix,
                               uint32_t keys,
                               struct SfaPoolResult *out);

// Saves the chunks that this rank is the writer of, unless they exist. It joins no collective.
// `SFA_STATUS_STORE` says that a put failed; the layer is unharmed.
SfaStatus sfa_pool_save(struct SfaLayer *layer, const struct SfaStore *store, const struct SfaPrefix *prefix);

// `sfa_pool_save` under `keys`. With `SFA_KEYS_PORTABLE`, DCP and an interleave below the block size, it gathers
// each block to its writer, so every rank of the stage must call it.
SfaStatus sfa_pool_save_with(struct SfaLayer *layer,
                             const struct SfaStore *store,
                             const struct SfaPrefix *prefix,
                             uint32_t keys);

// Loads this rank's pages, and stores how many leading tokens every rank of the stage now has. All must call it.
// A value that is gone or has the wrong size is no error: it cuts that count back to its chunk.
SfaStatus sfa_pool_load(struct SfaLayer *layer,
                        const struct SfaStore *store,
                        const struct SfaPrefix *prefix,
                        size_t *tokens);

// `sfa_pool_load` under `keys`. It also says what this rank could not load, and the likely cause of a wrong size.
SfaStatus sfa_pool_load_with(struct SfaLayer *layer,
                             const struct SfaStore *store,
                             const struct SfaPrefix *prefix,
                             uint32_t keys,
                             struct SfaPoolResult *out);

// Checks the sizes.
SfaStatus sfa_topology_create(const struct SfaTopologySizes *sizes, struct SfaTopology **out);

void sfa_topology_destroy(struct SfaTopology *topology);

SfaStatus sfa_topology_coordinates(const struct SfaTopology *topology,
                                   size_t rank,
                                   struct SfaCoordinates *out);

// Lists the ranks in the group of `rank` along an `SFA_AXIS_`, ascending.
SfaStatus sfa_topology_group(const struct SfaTopology *topology,
                             uint32_t axis,
                             size_t rank,
                             size_t *out,
                             size_t capacity,
                             size_t *count);

// Lists the `SFA_AXIS_` values that a layer's collectives use.
SfaStatus sfa_topology_collective_axes(const struct SfaTopology *topology,
                                       uint32_t *out,
                                       size_t capacity,
                                       size_t *count);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ASCEND_SFA_H */
