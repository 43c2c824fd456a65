// ggml_flash_attn_ext on ggml's CPU back end. Run against ggml 0.12.0 (conda-forge's llama.cpp 9222).
//
// Domain
//   Forms dense and decode, in f32, f16 and bf16, with grouped heads, V of its own head size, any scale, a soft cap,
//   sinks, chunks, and V inside K. ALiBi has the usual slopes, which ggml computes itself.
//   K and V may be q8_0 or q4_0, at even addresses, since a block begins with an f16.
//   They go to ggml where they lie, with their strides; it asserts that rows are contiguous, so there is no inner
//   stride. It aborts on an invalid call by design, and has no LSE.
// Conventions
//   Q and the result are always F32. The adapter widens Q, which is exact, and rounds the result to the case's type.
//   The operator has no default scale, causal rule, window or lengths. The adapter passes 1/sqrt(D) and folds the rest
//   into the one additive F16 mask, as llama.cpp does, so a mask of another float type is outside the domain. A decode
//   call shows ggml the whole cache, with the unused slots masked.
//   ggml multiplies that mask by the ALiBi slope, so it holds the negated distances. Those leave no room for a bias,
//   and are exact up to 2,048. A row that sees no key gives zeros.
//   `--param threads=N` sets ggml's thread count, 1 by default. One query against 512 keys or more is split among them.
// Allowances
//   low-sums: below 64 queries, an F16 V is summed in F16, rounded after every key. With equal scores and V all ones,
//   4,096 keys give 0.5 where the answer is 1, since the sum stalls at 2,048.
//   Other types are summed in F32, so ggml.flash_f32sums is the same call on f32 and bf16 with no allowance.
//   int8-q: beside a quantized K, Q becomes q8_0 for the dot products. ggml.quantized has those calls with no
//   allowance.
#include <ggml-cpu.h>
#include <ggml.h>

#include <algorithm>
#include <charconv>
#include <iterator>
#include <memory>
#include <new>
#include <string_view>
#include <vector>

#include "kernels/common/elements.h"
#include "kernels/common/read.h"

#define GGML_DOMAIN                                                                                       \
  "form=dense,decode layout=any causal=any window=any scale=any grouped=any own_v_dim=any kv_shared=any " \
  "q_strides!=inner k_strides!=inner v_strides!=inner q_offset=any k_offset=any v_offset=any mask=any "   \
  "softcap=any mask_broadcast=any mask_dtype=same,f16 mask!=additive|mask_dtype=f16|dtype=f16 sinks=any " \
  "chunk=any v_in_k=any alibi=none,usual alibi=none|mask!=additive alibi=none|q_len<=2048 alibi=none|kv_len<=2048"

#define GGML_BLOCKS                                                                             \
  " kv_dtype=same|k_offset%2=0 kv_dtype=same|v_offset%2=0 kv_dtype=same|k_strides!=padded_odd " \
  "kv_dtype=same|v_strides!=padded_odd kv_dtype="

namespace attnfuzz::kernel {
namespace {

constexpr int kMaxThreads = 64;
constexpr float kMaxBias = 8;  // The exponent of the smallest slope.

// A row-major tensor of the adapter's own.
template <typename Element>
struct Buffer {
  Buffer(int32_t dtype, View::Axes size) : elements(size.batch * size.head * size.token * size.channel) {
    const int64_t plane = size.token * size.channel;
    view = {reinterpret_cast<char*>(elements.data()), dtype, sizeof(Element), size,
            View::Axes{size.head * plane, plane, size.channel, 1}};
  }
  Element* Row(int64_t b, int64_t h, int64_t i) const { return reinterpret_cast<Element*>(view.Row(b, h, i)); }

  std::vector<Element> elements;
  View view;
};

template <typename Visit>
void ForEachRow(View::Axes size, Visit visit) {
  for (int64_t b = 0; b < size.batch; ++b) {
    for (int64_t h = 0; h < size.head; ++h) {
      for (int64_t i = 0; i < size.token; ++i) visit(b, h, i);
    }
  }
}

Buffer<float> Widened(const View& view) {
  Buffer<float> wide(ATTNFUZZ_F32, view.size);
  ForEachRow(view.size, [&](int64_t b, int64_t h, int64_t i) { LoadRow(view, view.Row(b, h, i), wide.Row(b, h, i)); });
  return wide;
}

bool NeedsMask(const Problem& p) {
  const attnfuzz_options& options = p.options;
  return p.mask || p.kv_lens != nullptr || options.causal != ATTNFUZZ_NOT_CAUSAL || options.window_left >= 0 ||
         options.window_right >= 0 || p.chunk > 0 || p.slopes;
}

// ggml broadcasts a mask over sequences and heads, but not over queries or keys.
Buffer<uint16_t> FoldedMask(const Problem& p) {
  const int64_t sequences = p.kv_lens != nullptr ? p.batch : p.mask.size.batch;
  Buffer<uint16_t> mask(ATTNFUZZ_F16, {sequences, p.mask.size.head, p.q.size.token, p.k.size.token});
  std::ranges::fill(mask.elements, FloatToF16(kHidden));
  ForEachRow(mask.view.size, [&](int64_t b, int64_t h, int64_t i) {
    const Range keys = p.Visible(b, i);
    const auto show = [&](auto bias) {
      for (int64_t j = keys.begin; j < keys.end; ++j) {
        const int64_t distance = p.slopes ? std::abs(p.Position(b, i) - j) : 0;
        mask.Row(b, h, i)[j] = FloatToF16(bias(j) - static_cast<float>(distance));
      }
    };
    p.mask ? WithChannels(p.mask, p.mask.Row(b, h, i), show) : show([](int64_t) { return 0.0F; });
  });
  return mask;
}

// A ggml tensor over the view's own memory.
ggml_tensor* Wrap(ggml_context* context, const View& view, const Coding& coding = {}) {
  constexpr ggml_type kTypes[] = {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16};
  const ggml_type type = !coding                               ? kTypes[view.dtype]
                         : coding.encoding == ATTNFUZZ_KV_Q8_0 ? GGML_TYPE_Q8_0
                                                               : GGML_TYPE_Q4_0;
  const View::Axes size = view.size;
  const int64_t channels =
      size.channel * view.element_bytes / static_cast<int64_t>(ggml_type_size(type)) * ggml_blck_size(type);
  ggml_tensor* tensor = ggml_new_tensor_4d(context, type, channels, size.token, size.head, size.batch);
  const int64_t strides[] = {1, view.stride.token, view.stride.head, view.stride.batch};
  for (int axis = 1; axis < GGML_MAX_DIMS; ++axis) {
    if (tensor->ne[axis] > 1) tensor->nb[axis] = strides[axis] * view.element_bytes;
  }
  tensor->data = view.data;
  return tensor;
}

ggml_status Compute(ggml_context* context, ggml_tensor* result, int threads) {
  ggml_cgraph* graph = ggml_new_graph_custom(context, 8, false);
  ggml_build_forward_expand(graph, result);
  ggml_cplan plan = ggml_graph_plan(graph, threads, nullptr);
  std::vector<uint8_t> work(plan.work_size, 0xFF);  // NaN, so that scratch which is read before it is written shows.
  plan.work_data = work.data();
  return ggml_graph_compute(graph, &plan);
}

ggml_status Attend(const Problem& p, int threads) {
  const ggml_init_params params = {.mem_size = 8 * ggml_tensor_overhead() + ggml_graph_overhead_custom(8, false),
                                   .no_alloc = true};
  const std::unique_ptr<ggml_context, decltype(&ggml_free)> owner(ggml_init(params), ggml_free);
  ggml_context* context = owner.get();

  const Buffer<float> wide_q = p.dtype == ATTNFUZZ_F32 ? Buffer<float>(ATTNFUZZ_F32, {}) : Widened(p.q);
  const Buffer<uint16_t> mask = NeedsMask(p) ? FoldedMask(p) : Buffer<uint16_t>(ATTNFUZZ_F16, {});
  ggml_tensor* result = ggml_flash_attn_ext(context, Wrap(context, p.dtype == ATTNFUZZ_F32 ? p.q : wide_q.view),
                                            Wrap(context, p.k, p.k_coding), Wrap(context, p.v, p.v_coding),
                                            NeedsMask(p) ? Wrap(context, mask.view) : nullptr, p.scale,
                                            p.slopes ? kMaxBias : 0, p.softcap);
  if (p.sinks) {
    ggml_tensor* sinks = ggml_new_tensor_1d(context, GGML_TYPE_F32, p.heads);
    sinks->data = p.sinks.data;
    ggml_flash_attn_ext_add_sinks(result, sinks);
  }

  // The result has its heads inside its tokens.
  Buffer<float> out(ATTNFUZZ_F32, {p.batch, p.q.size.token, p.heads, p.v_dim});
  std::ranges::fill(out.elements, std::numeric_limits<float>::quiet_NaN());
  result->data = out.elements.data();
  const ggml_status status = Compute(context, result, threads);
  ForEachRow(p.out.size,
             [&](int64_t b, int64_t h, int64_t i) { StoreRow(p.out, p.out.Row(b, h, i), out.Row(b, i, h)); });
  return status;
}

int32_t Run(const attnfuzz_call* call) {
  const char* param = attnfuzz_find_param(call, "threads");
  const std::string_view text = param != nullptr ? param : "1";
  const char* end = text.data() + text.size();
  int threads = 0;
  if (std::from_chars(text.data(), end, threads).ptr != end || threads < 1 || threads > kMaxThreads) {
    return attnfuzz_decline(call, ATTNFUZZ_REFUSED, "threads must be a whole number from 1 to 64");
  }
  Problem p;
  if (const char* reason = Read(*call, p)) return attnfuzz_decline(call, ATTNFUZZ_REFUSED, reason);
  try {
    const ggml_status status = Attend(p, threads);
    if (status != GGML_STATUS_SUCCESS) return attnfuzz_decline(call, ATTNFUZZ_ERROR, ggml_status_to_string(status));
  } catch (const std::bad_alloc&) {
    return attnfuzz_decline(call, ATTNFUZZ_ERROR, "out of memory");
  }
  return ATTNFUZZ_OK;
}

attnfuzz_kernel Kernel(const char* name, const char* domain, const char* allow) {
  return {.size = sizeof(attnfuzz_kernel),
          .name = name,
          .run = Run,
          .domain = domain,
          .allow = allow,
          .version = ggml_version()};
}

}  // namespace
}  // namespace attnfuzz::kernel

const attnfuzz_plugin* attnfuzz_get_plugin() {
  using attnfuzz::kernel::Kernel;
  ggml_cpu_init();
  static const attnfuzz_kernel kernels[] = {
      Kernel("flash", GGML_DOMAIN GGML_BLOCKS "same,q8_0,q4_0", "low-sums,int8-q"),
      Kernel("flash_f32sums", GGML_DOMAIN " dtype=f32,bf16", nullptr),
      Kernel("quantized", GGML_DOMAIN GGML_BLOCKS "q8_0,q4_0", nullptr)};
  static const attnfuzz_plugin plugin = {ATTNFUZZ_ABI_MAJOR, ATTNFUZZ_ABI_MINOR, std::size(kernels), kernels};
  return &plugin;
}
