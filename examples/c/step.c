// Plans and runs a prefill and a decode step on two ranks (PCP 2, DCP 2), a thread each, and checks every
// output against attention written out in plain C. docs/c-api.md has the commands that build it.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "ascend_sfa.h"

enum { RANKS = 2, PROMPT = 21, LENGTH = PROMPT + 1, BLOCK_SIZE = 4, BLOCKS = 3 };
enum { HEADS = 4, LATENT = 32, ROPE = 8, INDEX_HEADS = 2, INDEX_DIM = 16, TOPK = 6 };
static const float SCALE = 0.2f;

// What a model's projections give for one token. All tensors are strided views of an array of these.
typedef struct {
    float q_nope[HEADS][LATENT], q_rope[HEADS][ROPE], kv_latent[LATENT], k_rope[ROPE];
    float index_q[INDEX_HEADS][INDEX_DIM], index_k[INDEX_DIM], index_weights[INDEX_HEADS];
} Token;
enum { TOKEN_FLOATS = sizeof(Token) / sizeof(float) };

static Token request[LENGTH];

typedef struct {
    const SfaTopology *topology;
    SfaComm *comm;
    size_t rank, checked;
    double worst_error;
} Rank;

static void check(SfaStatus status)
{
    if (status == SFA_STATUS_OK) return;
    fprintf(stderr, "error: %s\n", sfa_last_error());
    exit(1);
}

static double dot(const float *a, const float *b, int n)
{
    double sum = 0;
    for (int i = 0; i < n; ++i) sum += (double)a[i] * b[i];
    return sum;
}

// How far `out` is from the single-device result at `position`.
static double error_at(size_t position, float out[HEADS][LATENT])
{
    const Token *query = &request[position];
    double scores[LENGTH] = {0}, worst = 0;
    for (size_t s = 0; s <= position; ++s) {
        for (int h = 0; h < INDEX_HEADS; ++h) {
            scores[s] +=
                query->index_weights[h] * fmax(0, dot(query->index_q[h], request[s].index_k, INDEX_DIM));
        }
    }
    for (int h = 0; h < HEADS; ++h) {
        double total = 0, sums[LATENT] = {0};
        for (size_t s = 0; s <= position; ++s) {
            int better = 0;
            for (size_t r = 0; r <= position; ++r)
                better += scores[r] > scores[s] || (scores[r] == scores[s] && r < s);
            if (better >= TOPK) continue;
            const Token *key = &request[s];
            const double logit =
                dot(query->q_nope[h], key->kv_latent, LATENT) + dot(query->q_rope[h], key->k_rope, ROPE);
            total += exp(SCALE * logit);
            for (int d = 0; d < LATENT; ++d) sums[d] += exp(SCALE * logit) * key->kv_latent[d];
        }
        for (int d = 0; d < LATENT; ++d) {
            const double error = fabs(out[h][d] - sums[d] / total);
            worst = fmax(worst, isnan(error) ? INFINITY : error);
        }
    }
    return worst;
}

static SfaTensor field_2d(void *first, size_t tokens, size_t width)
{
    return (SfaTensor){first, SFA_DTYPE_F32, 2, {tokens, width}, {TOKEN_FLOATS, 1}};
}

static SfaTensor field_3d(void *first, size_t tokens, size_t heads, size_t width)
{
    return (SfaTensor){first, SFA_DTYPE_F32, 3, {tokens, heads, width}, {TOKEN_FLOATS, width, 1}};
}

static void run_step(Rank *self, SfaPlanner *planner, SfaLayer *layer, const SfaCache *cache, size_t computed,
                     size_t scheduled)
{
    const int32_t block_ids[BLOCKS] = {2, 0, 1};
    const SfaRequest scheduled_request = {computed, scheduled, PROMPT, block_ids, BLOCKS, 0};
    const SfaBatch batch = {.struct_size = sizeof batch, .requests = &scheduled_request, .num_requests = 1};
    check(sfa_planner_plan(planner, &batch));
    check(sfa_layer_load(layer, planner, 0));

    // The rows say which tokens this rank computes. Without TP, its PCP rank is its rank.
    SfaRow rows[2];
    size_t num_rows, n = 0, positions[LENGTH];
    Token tokens[LENGTH];
    check(sfa_planner_rows(planner, self->rank, rows, 2, &num_rows));
    for (size_t r = 0; r < num_rows; ++r) {
        for (size_t i = 0; i < rows[r].len; ++i, ++n) {
            positions[n] = rows[r].start_pos + i;
            tokens[n] = request[positions[n]];
        }
    }

    int32_t topk[LENGTH][TOPK] = {{0}};
    float out[LENGTH][HEADS][LATENT] = {{{0}}};
    const SfaTensors tensors = {
        .struct_size = sizeof tensors,
        .q_nope = field_3d(tokens->q_nope, n, HEADS, LATENT),
        .q_rope = field_3d(tokens->q_rope, n, HEADS, ROPE),
        .kv_latent = field_2d(tokens->kv_latent, n, LATENT),
        .k_rope = field_2d(tokens->k_rope, n, ROPE),
        .index_q = field_3d(tokens->index_q, n, INDEX_HEADS, INDEX_DIM),
        .index_k = field_2d(tokens->index_k, n, INDEX_DIM),
        .index_weights = field_2d(tokens->index_weights, n, INDEX_HEADS),
        .topk = {.data = topk, .dtype = SFA_DTYPE_I32, .axes = 2, .shape = {n, TOPK}},
        .out = {.data = out, .dtype = SFA_DTYPE_F32, .axes = 3, .shape = {n, HEADS, LATENT}},
    };
    check(sfa_layer_forward(layer, &tensors, cache));
    for (size_t t = 0; t < n; ++t)
        self->worst_error = fmax(self->worst_error, error_at(positions[t], out[t]));
    self->checked += n;
}

static void *run_rank(void *argument)
{
    Rank *self = argument;
    const SfaShape shape = {sizeof shape, HEADS, LATENT, ROPE, INDEX_HEADS, INDEX_DIM, TOPK, SCALE};
    const SfaLimits limits = {
        .struct_size = sizeof limits, .max_tokens = PROMPT, .max_requests = 1, .max_model_len = LENGTH};
    const SfaLayerConfig config = {
        .struct_size = sizeof config, .shape = &shape, .limits = &limits, .dtype = SFA_DTYPE_F32};
    SfaBackend *backend;
    SfaPlanner *planner;
    SfaLayer *layer;
    check(sfa_backend_cpu(1, &backend));
    check(sfa_planner_create(self->topology, &limits, self->rank, &planner));
    check(sfa_layer_create(self->topology, &config, self->rank, backend, self->comm, &layer));

    SfaCache cache = {.struct_size = sizeof cache};
    check(sfa_layer_cache_layout(layer, BLOCKS, &cache));
    SfaTensor *planes[3] = {&cache.main[0], &cache.main[1], &cache.index[0]};
    SfaBuffer *buffers[3];
    for (int i = 0; i < 3; ++i) {
        const size_t *size = planes[i]->shape;
        check(sfa_buffer_create(layer, size[0] * size[1] * size[2] * sizeof(float), &buffers[i]));
        planes[i]->data = sfa_buffer_data(buffers[i]);
    }

    run_step(self, planner, layer, &cache, 0, PROMPT);
    run_step(self, planner, layer, &cache, PROMPT, 1);

    for (int i = 0; i < 3; ++i) sfa_buffer_destroy(buffers[i]);
    sfa_layer_destroy(layer);
    sfa_planner_destroy(planner);
    sfa_backend_destroy(backend);
    return NULL;
}

int main(void)
{
    if (sfa_abi_version() != SFA_ABI_VERSION) {
        fprintf(stderr, "error: ascend-sfa %s does not match this program's header\n", sfa_version());
        return 1;
    }
    for (size_t i = 0; i < LENGTH * TOKEN_FLOATS; ++i)
        ((float *)request)[i] = 2.0f * rand() / (float)RAND_MAX - 1;

    const SfaTopologySizes sizes = {
        .struct_size = sizeof sizes, .pcp = RANKS, .dcp = RANKS, .block_size = BLOCK_SIZE};
    SfaTopology *topology;
    SfaComm *comms[RANKS];
    check(sfa_topology_create(&sizes, &topology));
    check(sfa_comm_local(topology, 0, comms, RANKS));

    Rank ranks[RANKS];
    pthread_t threads[RANKS];
    for (size_t r = 0; r < RANKS; ++r) {
        ranks[r] = (Rank){.topology = topology, .comm = comms[r], .rank = r};
        if (pthread_create(&threads[r], NULL, run_rank, &ranks[r])) return 1;
    }
    bool correct = true;
    for (size_t r = 0; r < RANKS; ++r) {
        pthread_join(threads[r], NULL);
        printf("rank %zu: %zu tokens, largest error %.1e\n", r, ranks[r].checked, ranks[r].worst_error);
        correct &= ranks[r].worst_error < 1e-5;
        sfa_comm_destroy(comms[r]);
    }
    sfa_topology_destroy(topology);
    return correct ? 0 : 1;
}
