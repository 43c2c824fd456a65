/* A correct tiled kernel for every form. scripts/bench-mutants changes the lines between the two marks, one at a time.
 */
#include <math.h>
#include <stdlib.h>

#include "attnfuzz_plugin.h"

enum { kRows = 8, kKeys = 32, kSplitKeys = 1024 };
enum { kBatch, kHead, kToken, kChannel };

/* In a pool of pages the batch is the page, and in a mask the channel is the key. An axis of size 1 broadcasts. */
typedef struct {
  char* data;
  int32_t dtype, given;
  int64_t size[4], stride[4];
} View;

typedef struct {
  const attnfuzz_options* options;
  View q, k, v, new_k, new_v, mask, blocks, out, lse;
  const int32_t *q_lens, *kv_lens, *q_starts, *kv_starts, *table;
  int64_t batch, pages, dim, v_dim;
  float scale, softcap;
} Call;

/* Some queries of one head of one sequence. */
typedef struct {
  int64_t batch, head, kv_head, q_len, kv_len, q_start, first, rows;
} Tile;

typedef struct {
  float peak[kRows], sum[kRows], *out;
} Partial;

typedef struct {
  float *q, *k, *v;
  Partial part, total;
} Scratch;

static int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }

/* Mutants begin. */

static int64_t Offset(const View* view, int64_t batch, int64_t head, int64_t token) {
  return batch * view->stride[kBatch] + head * view->stride[kHead] + token * view->stride[kToken];
}

static inline float Load(const View* view, int64_t row, int64_t channel) {
  const int64_t at = row + channel * view->stride[kChannel];
  if (view->dtype == ATTNFUZZ_F32) return ((const float*)view->data)[at];
  if (view->dtype == ATTNFUZZ_F16) return ((const _Float16*)view->data)[at];
  if (view->dtype == ATTNFUZZ_BOOL) return view->data[at] != 0 ? 0 : -INFINITY;
  const uint32_t bits = (uint32_t)((const uint16_t*)view->data)[at] << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void Store(const View* view, int64_t row, int64_t channel, float value) {
  const int64_t at = row + channel * view->stride[kChannel];
  if (view->dtype == ATTNFUZZ_F32) ((float*)view->data)[at] = value;
  if (view->dtype == ATTNFUZZ_F16) ((_Float16*)view->data)[at] = (_Float16)value;
  if (view->dtype == ATTNFUZZ_BF16) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits += 0x7FFF + (bits >> 16) % 2;
    ((uint16_t*)view->data)[at] = bits >> 16;
  }
}

static int64_t KeyOffset(const Call* c, const View* view, const Tile* t, int64_t key) {
  if (c->kv_starts) return Offset(view, 0, t->kv_head, c->kv_starts[t->batch] + key);
  if (!c->table) return Offset(view, t->batch, t->kv_head, key);
  const int64_t page = c->table[t->batch * c->pages + key / view->size[kToken]];
  return Offset(view, page, t->kv_head, key % view->size[kToken]);
}

static int64_t Position(const Call* c, const Tile* t, int64_t row) {
  const int64_t shift = c->options->window_align == ATTNFUZZ_BOTTOM_RIGHT ? t->kv_len - t->q_len : 0;
  return t->first + row + shift;
}

static int64_t FirstKey(const Call* c, const Tile* t, int64_t row) {
  if (c->options->window_left < 0) return 0;
  return Max(Position(c, t, row) - c->options->window_left, 0);
}

static int64_t EndOfKeys(const Call* c, const Tile* t, int64_t row) {
  const int64_t ahead = c->options->causal != ATTNFUZZ_NOT_CAUSAL ? 0 : c->options->window_right;
  if (ahead < 0) return t->kv_len;
  return Min(Position(c, t, row) + ahead + 1, t->kv_len);
}

static int IsKept(const Call* c, const Tile* t, int64_t row, int64_t key) {
  const int64_t list = Offset(&c->blocks, t->batch, t->head, (t->first + row) / c->options->block_q);
  const uint16_t *kept = (const uint16_t*)c->blocks.data + list, block = key / c->options->block_k;
  int64_t low = 0, high = c->blocks.size[kChannel] - 1;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (kept[middle] < block) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return kept[low] == block;
}

static float Score(const Call* c, const Tile* t, const Scratch* s, int64_t row, int64_t key, int64_t slot) {
  if (c->blocks.given && !IsKept(c, t, row, key)) return -INFINITY;
  const float bias = c->mask.given ? Load(&c->mask, Offset(&c->mask, t->batch, t->head, t->first + row), key) : 0;
  if (bias == -INFINITY) return bias;
  float dot = 0;
#pragma omp simd reduction(+ : dot)
  for (int64_t d = 0; d < c->dim; ++d) dot += s->q[row * c->dim + d] * s->k[slot * c->dim + d];
  dot *= c->scale;
  if (c->softcap > 0) dot = c->softcap * tanhf(dot / c->softcap);
  return dot + bias;
}

static void Clear(const Call* c, Partial* p, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    p->peak[row] = -INFINITY;
    p->sum[row] = 0;
    memset(p->out + row * c->v_dim, 0, c->v_dim * sizeof(float));
  }
}

static void Raise(const Call* c, Partial* p, int64_t row, float peak) {
  if (!(peak > p->peak[row])) return;
  const float factor = expf(p->peak[row] - peak);
  p->peak[row] = peak;
  p->sum[row] *= factor;
  for (int64_t d = 0; d < c->v_dim; ++d) p->out[row * c->v_dim + d] *= factor;
}

static void Accumulate(const Call* c, Partial* p, int64_t row, float factor, float sum, const float* values) {
  p->sum[row] += factor * sum;
  for (int64_t d = 0; d < c->v_dim; ++d) p->out[row * c->v_dim + d] += factor * values[d];
}

static void AttendToKeys(const Call* c, const Tile* t, Scratch* s, int64_t begin, int64_t end) {
  for (int64_t key = begin; key < end; ++key) {
    const int64_t k = KeyOffset(c, &c->k, t, key), v = KeyOffset(c, &c->v, t, key);
    for (int64_t d = 0; d < c->dim; ++d) s->k[(key - begin) * c->dim + d] = Load(&c->k, k, d);
    for (int64_t d = 0; d < c->v_dim; ++d) s->v[(key - begin) * c->v_dim + d] = Load(&c->v, v, d);
  }
  const int is_interior = begin >= FirstKey(c, t, t->rows - 1) && end <= EndOfKeys(c, t, 0);
  for (int64_t row = 0; row < t->rows; ++row) {
    const int64_t low = is_interior ? begin : Max(begin, FirstKey(c, t, row));
    const int64_t high = is_interior ? end : Min(end, EndOfKeys(c, t, row));
    float scores[kKeys], peak = -INFINITY;
    for (int64_t key = low; key < high; ++key) {
      scores[key - begin] = Score(c, t, s, row, key, key - begin);
      peak = fmaxf(peak, scores[key - begin]);
    }
    Raise(c, &s->part, row, peak);
    for (int64_t slot = low - begin; slot < high - begin; ++slot) {
      if (scores[slot] == -INFINITY) continue;
      Accumulate(c, &s->part, row, expf(scores[slot] - s->part.peak[row]), 1, s->v + slot * c->v_dim);
    }
  }
}

static void Merge(const Call* c, Partial* total, const Partial* part, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    if (part->sum[row] == 0) continue;
    Raise(c, total, row, part->peak[row]);
    Accumulate(c, total, row, expf(part->peak[row] - total->peak[row]), part->sum[row], part->out + row * c->v_dim);
  }
}

static void AttendTile(const Call* c, const Tile* t, Scratch* s) {
  const int64_t token = t->q_start + t->first;
  for (int64_t row = 0; row < t->rows; ++row) {
    const int64_t q = Offset(&c->q, t->batch, t->head, token + row);
    for (int64_t d = 0; d < c->dim; ++d) s->q[row * c->dim + d] = Load(&c->q, q, d);
  }
  Clear(c, &s->total, t->rows);
  const int64_t end = EndOfKeys(c, t, t->rows - 1);
  for (int64_t split = FirstKey(c, t, 0) / kKeys * kKeys; split < end; split += kSplitKeys) {
    const int64_t stop = Min(split + kSplitKeys, end);
    Clear(c, &s->part, t->rows);
    for (int64_t key = split; key < stop; key += kKeys) AttendToKeys(c, t, s, key, Min(key + kKeys, stop));
    Merge(c, &s->total, &s->part, t->rows);
  }
  for (int64_t row = 0; row < t->rows; ++row) {
    const int64_t out = Offset(&c->out, t->batch, t->head, token + row);
    const float sum = s->total.sum[row], inverse = sum == 0 ? 0 : 1 / sum;
    for (int64_t d = 0; d < c->v_dim; ++d) Store(&c->out, out, d, s->total.out[row * c->v_dim + d] * inverse);
    Store(&c->lse, Offset(&c->lse, t->batch, t->head, token + row), 0, s->total.peak[row] + logf(sum));
  }
}

static void Append(const View* fresh, const View* cache, int64_t batch, int64_t kv_len) {
  const int64_t start = kv_len - fresh->size[kToken];
  for (int64_t head = 0; head < fresh->size[kHead]; ++head) {
    for (int64_t token = 0; token < fresh->size[kToken]; ++token) {
      const int64_t from = Offset(fresh, batch, head, token), to = Offset(cache, batch, head, start + token);
      for (int64_t d = 0; d < fresh->size[kChannel]; ++d) Store(cache, to, d, Load(fresh, from, d));
    }
  }
}

static void AttendSequence(const Call* c, Scratch* s, int64_t batch) {
  Tile t = {.batch = batch, .q_start = c->q_starts ? c->q_starts[batch] : 0};
  t.q_len = c->q_lens ? c->q_lens[batch] : c->q.size[kToken];
  t.kv_len = c->kv_lens ? c->kv_lens[batch] : c->k.size[kToken];
  if (c->new_k.given) {
    Append(&c->new_k, &c->k, batch, t.kv_len);
    Append(&c->new_v, &c->v, batch, t.kv_len);
  }
  for (t.head = 0; t.head < c->q.size[kHead]; ++t.head) {
    t.kv_head = t.head / (c->q.size[kHead] / c->k.size[kHead]);
    for (t.first = 0; t.first < t.q_len; t.first += kRows) {
      t.rows = Min(t.q_len - t.first, kRows);
      AttendTile(c, &t, s);
    }
    for (int64_t token = t.q_len; !c->q_starts && token < c->q.size[kToken]; ++token) {
      for (int64_t d = 0; d < c->v_dim; ++d) Store(&c->out, Offset(&c->out, batch, t.head, token), d, 0);
    }
  }
}

static const char* Problem(const Call* c) {
  if (c->k.size[kToken] != c->v.size[kToken]) return "K and V differ in length";
  if (c->k.size[kHead] > 0 && c->q.size[kHead] % c->k.size[kHead] != 0) return "the heads do not divide";
  for (int64_t batch = 0; c->kv_lens && !c->table && batch < c->batch; ++batch) {
    if (c->kv_lens[batch] > c->k.size[kToken]) return "a sequence is longer than its cache";
  }
  return NULL;
}

static void Attend(Call* c, Scratch* s) {
  c->scale = c->options->has_scale ? (float)c->options->scale : 1 / sqrtf((float)Max(c->dim, 1));
  for (int64_t batch = 0; batch < c->batch; ++batch) AttendSequence(c, s, batch);
}

/* Mutants end. */

/* `axes` has the tensor's axis for the batch, the head, the token and the channel, or a dash. */
static View FindView(const attnfuzz_call* call, const char* name, const char* axes) {
  const attnfuzz_tensor* tensor = attnfuzz_find_tensor(call, name);
  if (!tensor) return (View){0};
  View view = {tensor->data, tensor->dtype, 1};
  for (int n = 0; n < 4; ++n) {
    view.size[n] = axes[n] == '-' ? 1 : tensor->shape[axes[n] - '0'];
    view.stride[n] = view.size[n] == 1 ? 0 : tensor->strides[axes[n] - '0'];
  }
  return view;
}

static const int32_t* FindIndices(const attnfuzz_call* call, const char* name) {
  const attnfuzz_tensor* tensor = attnfuzz_find_tensor(call, name);
  return tensor ? tensor->data : NULL;
}

static Call Read(const attnfuzz_call* call) {
  const int32_t form = call->options->form;
  const int paged = form == ATTNFUZZ_PAGED, packed = paged || form == ATTNFUZZ_PACKED;
  const int cached = attnfuzz_find_tensor(call, "k_cache") != NULL;
  const char *batched = "0123", *queries = packed ? "-102" : batched, *keys = paged ? "0213" : queries;
  Call c = {.options = call->options,
            .q = FindView(call, "q", queries),
            .k = FindView(call, cached ? "k_cache" : "k", keys),
            .v = FindView(call, cached ? "v_cache" : "v", keys),
            .mask = FindView(call, "mask", batched),
            .blocks = FindView(call, "blocks", batched),
            .out = FindView(call, "out", queries),
            .lse = FindView(call, "lse", packed ? "-01-" : "012-"),
            .q_lens = FindIndices(call, "q_lens"),
            .kv_lens = FindIndices(call, "kv_lens"),
            .q_starts = FindIndices(call, "cu_seqlens_q"),
            .kv_starts = FindIndices(call, "cu_seqlens_k"),
            .table = FindIndices(call, "block_table"),
            .softcap = (float)attnfuzz_find_option(call, "softcap", 0)};
  if (form == ATTNFUZZ_CACHE) {
    c.new_k = FindView(call, "k", batched);
    c.new_v = FindView(call, "v", batched);
  }
  c.batch = packed ? attnfuzz_find_tensor(call, "q_lens")->shape[0] : c.q.size[kBatch];
  c.pages = paged ? attnfuzz_find_tensor(call, "block_table")->shape[1] : 0;
  c.dim = c.q.size[kChannel];
  c.v_dim = c.v.size[kChannel];
  return c;
}

static int32_t Run(const attnfuzz_call* call) {
  Call c = Read(call);
  const char* problem = Problem(&c);
  if (problem) return attnfuzz_decline(call, ATTNFUZZ_ERROR, problem);
  float* memory = malloc(sizeof(float) * ((kRows + kKeys) * c.dim + (kKeys + 2 * kRows) * c.v_dim + 1));
  if (!memory) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, "out of memory");
  Scratch s = {.q = memory, .k = memory + kRows * c.dim, .v = memory + (kRows + kKeys) * c.dim};
  s.part.out = s.v + kKeys * c.v_dim;
  s.total.out = s.part.out + kRows * c.v_dim;
  Attend(&c, &s);
  free(memory);
  return ATTNFUZZ_OK;
}

const attnfuzz_plugin* attnfuzz_get_plugin(void) {
  static const attnfuzz_kernel kKernel = {
      .size = sizeof kKernel,
      .writes_lse = 1,
      .name = "tiled",
      .run = Run,
      .domain =
          "form=any layout=any causal=any window=any scale=any softcap=any grouped=any own_v_dim=any empty=any "
          "invalid=any strides=any offsets=any kv_shared=any shared_buffer=any spare_keys=any spare_seqlen=any "
          "freed_pages=any mask=any mask_dtype=any mask_broadcast=any mask_expand=any",
      .padded_rows = "zero"};
  static const attnfuzz_plugin kPlugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, 1, &kKernel};
  return &kPlugin;
}
