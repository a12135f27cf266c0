// Causal attention over packed documents in float32, flash-style. cpp_attention.py compiles and calls it.
//
// Scores are held transposed, with a query in each vector lane, so a softmax needs no sum across lanes. Each task
// owns what it writes, so the result does not depend on the number of threads.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_VECTORS = 2;
#else
constexpr int LANES = 4, TILE_VECTORS = 2;
#endif
constexpr int TILE_ROWS = 6;            // a tile of sums, and one row of factors, fill the vector registers
constexpr int QUERIES = 64, KEYS = 48;  // a block of scores and its gradient stay in the first cache
constexpr float LOG2_E = 1.44269504088896f, LN_2 = 0.69314718055995f, LOWEST = -1e30f;

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));

Vector& at(float* address) { return *reinterpret_cast<Vector*>(address); }
Vector at(const float* address) { return *reinterpret_cast<const Vector*>(address); }
Vector filled(float value) { return value - Vector{}; }

// Within two roundings of 2^x, and 0 where that would be subnormal. NaN stays NaN.
Vector power_of_two(Vector x) {
    const Vector shifted = x + 0x1.8p23f;  // its lowest bits now hold the nearest integer
    const Vector y = (x - (shifted - 0x1.8p23f)) * LN_2;
    Vector series = filled(1.f / 5040);
    for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
        series = series * y + coefficient;
    }
    return x < -125.f ? Vector{} : series * (Vector)(((Bits)shifted + 127) << 23);
}

struct Strided {
    const float* data;
    int64_t down, across;
};

template <bool ADD, int ROWS, int VECTORS>
void multiply_tile(Strided left, const float* right, float* out, int inner, int width) {
    Vector sums[ROWS][VECTORS] = {};
    for (int step = 0; step < inner; ++step, left.data += left.across, right += width) {
        for (int row = 0; row < ROWS; ++row) {
            for (int v = 0; v < VECTORS; ++v) sums[row][v] += left.data[row * left.down] * at(right + v * LANES);
        }
    }
    for (int row = 0; row < ROWS; ++row, out += width) {
        for (int v = 0; v < VECTORS; ++v) at(out + v * LANES) = ADD ? at(out + v * LANES) + sums[row][v] : sums[row][v];
    }
}

template <bool ADD, int VECTORS, int ROWS = TILE_ROWS * TILE_VECTORS / std::max(VECTORS, 2)>
void multiply_strip(Strided left, const float* right, float* out, int rows, int inner, int width) {
    for (; rows >= ROWS; rows -= ROWS, left.data += ROWS * left.down, out += ROWS * width) {
        multiply_tile<ADD, ROWS, VECTORS>(left, right, out, inner, width);
    }
    if constexpr (ROWS > 1) multiply_strip<ADD, VECTORS, (ROWS + 2) / 3>(left, right, out, rows, inner, width);
}

// out [rows, width] = left [rows, inner] · right [inner, width], or += with ADD.
template <bool ADD, int VECTORS = TILE_VECTORS>
void multiply(Strided left, const float* right, float* out, int rows, int inner, int width, int done = 0) {
    for (; done + VECTORS * LANES <= width; done += VECTORS * LANES) {
        multiply_strip<ADD, VECTORS>(left, right + done, out + done, rows, inner, width);
    }
    if constexpr (VECTORS > 1) multiply<ADD, VECTORS / 2>(left, right, out, rows, inner, width, done);
}

// q, out and their gradients are [rows, heads, size]; lse and delta [rows, heads]; k and v
// [kv_heads, key_rows, size]. dk and dv are [heads, key_rows, size], for the caller to sum over the heads of a group.
struct Call {
    const float *q, *k, *v, *grad, *delta;
    float *out, *lse, *dq, *dk, *dv;
    const int32_t *offsets, *key_offsets;
    int64_t documents, key_rows, heads, kv_heads, size, window, threads;
    double scale;
};

struct Block {  // of one head's queries
    int64_t head, first;
    int64_t document_start, own_key;  // among the keys; `own_key` is that of the first query
    int count;
};

// Zeros that start on a cache line.
class Buffer {
    std::vector<float> storage;

   public:
    float* const data;

    explicit Buffer(int64_t elements)
        : storage(elements + 16), data(storage.data() + -(reinterpret_cast<uintptr_t>(storage.data()) / 4) % 16) {}
};

template <bool TRANSPOSED>
void load(const Call& call, const Block& block, const float* rows, float factor, float* buffer) {
    std::fill_n(buffer, QUERIES * call.size, 0.f);
    for (int query = 0; query < block.count; ++query) {
        const float* row = rows + ((block.first + query) * call.heads + block.head) * call.size;
        for (int d = 0; d < call.size; ++d) {
            buffer[TRANSPOSED ? d * QUERIES + query : query * call.size + d] = factor * row[d];
        }
    }
}

void store_transposed(const Call& call, const Block& block, const float* buffer, const float* factors, float* rows) {
    for (int query = 0; query < block.count; ++query) {
        float* row = rows + ((block.first + query) * call.heads + block.head) * call.size;
        for (int d = 0; d < call.size; ++d) row[d] = factors[query] * buffer[d * QUERIES + query];
    }
}

// For each run of keys that the block sees: fills `scores`, [keys, QUERIES], and calls `use`.
template <typename Use>
void for_each_key_block(const Call& call, const Block& block, const float* queries, float* scores, Use use) {
    const int64_t end = block.own_key + block.count, kv_head = block.head / (call.heads / call.kv_heads);
    for (int64_t first = std::max(block.document_start, block.own_key - call.window + 1); first < end; first += KEYS) {
        const int keys = std::min<int64_t>(KEYS, end - first);
        const int64_t offset = (kv_head * call.key_rows + first) * call.size;
        multiply<false>({call.k + offset, call.size, 1}, queries, scores, keys, call.size, QUERIES);
        for (int key = 0; key < keys; ++key) {
            const int64_t own_query = first + key - block.own_key;
            float* row = scores + key * QUERIES;
            std::fill(row, row + std::max<int64_t>(own_query, 0), -INFINITY);
            std::fill(row + std::min<int64_t>(own_query + call.window, QUERIES), row + QUERIES, -INFINITY);
        }
        use(first, keys, call.k + offset, call.v + offset);
    }
}

void forward_block(const Call& call, const Block& block) {
    Buffer queries(QUERIES * call.size), sums(QUERIES * call.size);
    alignas(64) float scores[KEYS * QUERIES], peaks[QUERIES], totals[QUERIES] = {};
    std::fill_n(peaks, QUERIES, LOWEST);
    load<true>(call, block, call.q, call.scale * LOG2_E, queries.data);

    for_each_key_block(call, block, queries.data, scores, [&](int64_t, int keys, const float*, const float* v) {
        for (int lane = 0; lane < QUERIES; lane += LANES) {
            float* column = scores + lane;
            Vector peak = at(peaks + lane), total = {};
            for (int key = 0; key < keys; ++key) {
                peak = peak > at(column + key * QUERIES) ? peak : at(column + key * QUERIES);
            }
            for (int key = 0; key < keys; ++key) {
                total += at(column + key * QUERIES) = power_of_two(at(column + key * QUERIES) - peak);
            }
            const Vector shrink = power_of_two(at(peaks + lane) - peak);
            for (int d = 0; d < call.size; ++d) at(sums.data + d * QUERIES + lane) *= shrink;
            at(totals + lane) = at(totals + lane) * shrink + total;
            at(peaks + lane) = peak;
        }
        multiply<true>({v, 1, call.size}, scores, sums.data, call.size, keys, QUERIES);
    });

    for (int query = 0; query < block.count; ++query) {
        call.lse[(block.first + query) * call.heads + block.head] = peaks[query] * M_LN2 + std::log(totals[query]);
        totals[query] = 1 / totals[query];
    }
    store_transposed(call, block, sums.data, totals, call.out);
}

void backward_block(const Call& call, const Block& block) {
    const int size = call.size;
    Buffer q(QUERIES * size), grad(QUERIES * size);
    Buffer q_transposed(QUERIES * size), grad_transposed(QUERIES * size), dq_transposed(QUERIES * size);
    alignas(64) float weights[KEYS * QUERIES], dscores[KEYS * QUERIES], lse[QUERIES], delta[QUERIES], scales[QUERIES];
    load<false>(call, block, call.q, call.scale, q.data);
    load<true>(call, block, call.q, call.scale * LOG2_E, q_transposed.data);
    load<false>(call, block, call.grad, 1, grad.data);
    load<true>(call, block, call.grad, 1, grad_transposed.data);
    for (int query = 0; query < QUERIES; ++query) {
        const int64_t index = (block.first + query) * call.heads + block.head;
        lse[query] = query < block.count ? call.lse[index] * M_LOG2E : -LOWEST;
        delta[query] = query < block.count ? call.delta[index] : 0;
        scales[query] = call.scale;
    }

    const auto use = [&](int64_t first, int keys, const float* k, const float* v) {
        multiply<false>({v, size, 1}, grad_transposed.data, dscores, keys, size, QUERIES);
        for (int index = 0; index < keys * QUERIES; index += LANES) {
            at(weights + index) = power_of_two(at(weights + index) - at(lse + index % QUERIES));
            at(dscores + index) = at(weights + index) * (at(dscores + index) - at(delta + index % QUERIES));
        }
        const int64_t offset = (block.head * call.key_rows + first) * size;
        multiply<true>({weights, QUERIES, 1}, grad.data, call.dv + offset, keys, block.count, size);
        multiply<true>({dscores, QUERIES, 1}, q.data, call.dk + offset, keys, block.count, size);
        multiply<true>({k, 1, size}, dscores, dq_transposed.data, size, keys, QUERIES);
    };
    for_each_key_block(call, block, q_transposed.data, weights, use);
    store_transposed(call, block, dq_transposed.data, scales, call.dq);
}

void for_each_block(const Call& call, void (*run)(const Call&, const Block&)) {
#pragma omp parallel for schedule(dynamic) num_threads(call.threads)
    for (int64_t task = 0; task < call.documents * call.heads; ++task) {
        const int64_t document = task / call.heads, end = call.offsets[document + 1];
        for (int64_t first = call.offsets[document]; first < end; first += QUERIES) {
            const int64_t own_key = call.key_offsets[document + 1] - (end - first);
            const int count = std::min<int64_t>(QUERIES, end - first);
            run(call, {task % call.heads, first, call.key_offsets[document], own_key, count});
        }
    }
}

}  // namespace

extern "C" void forward(const Call* call) { for_each_block(*call, forward_block); }
extern "C" void backward(const Call* call) { for_each_block(*call, backward_block); }
