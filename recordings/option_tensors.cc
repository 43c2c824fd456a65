#include "recordings/option_tensors.h"

#include <algorithm>
#include <cmath>

#include "base/limits.h"
#include "base/words.h"
#include "cases/recipe/fields.h"

namespace attnfuzz {
namespace {

std::optional<int64_t> LatentWidth(const std::optional<std::string>& text) {
  if (!text || text->empty() || Lowercase(*text) == "none") return std::nullopt;
  Field width = GetField("v_dim");
  width.name = "head_dim_v";
  return static_cast<int64_t>(width.Parse(*text));
}

// As f32. Axes of size 1 round the heads do not count.
Tensor PerHead(Contents& contents, const std::string& name, const Attention& a, bool by_sequence) {
  const Tensor& given = contents.Get(name);
  if (!IsFloat(given.dtype)) throw InputError("{} holds {}, not floats", name, Name(given.dtype));
  const bool is_shared = given.Count() == a.q_heads() && std::ranges::count(given.Shape(), a.q_heads()) > 0;
  if (!is_shared && !(by_sequence && given.Shape() == std::vector{a.batch(), a.q_heads()})) {
    throw InputError("{} has shape {}, but should be [H]{}, where H is {}", name, given.ShapeText(),
                     by_sequence ? " or [B, H]" : "", a.q_heads());
  }
  Tensor values = given.As(DType::kF32);
  if (is_shared) values = {DType::kF32, 1, {a.q_heads(), 1, 1, 1}, {1}, values.data, values.owner};
  for (int64_t n = 0; n < values.Count(); ++n) {
    const float value = reinterpret_cast<const float*>(values.data)[n];
    if (!std::isfinite(value) && !(name == "sinks" && value < 0))
      throw InputError("{} holds {}, which leaves no answer", name, value);
  }
  return values;
}

// [B, Sq, K], or [tokens, 1, K] for packed queries.
Tensor ListsAsGiven(Contents& contents, const Attention& a, bool packed) {
  const Tensor& given = contents.Get("indices");
  CheckIntegers("indices", given);
  Tensor lists = given;
  if (lists.rank == 2) lists = lists.Transposed(1, 2);
  if (lists.rank == 4 && lists.shape[1] == 1) lists = lists.Transposed(1, 2);  // An axis of one head.
  if (lists.rank == 4 && lists.shape[2] == 1) lists = lists.Transposed(2, 3);
  const int64_t tokens = packed ? contents.Get("q").shape[0] : -1;
  const auto is = [&](int64_t outer, int64_t inner) {
    return given.rank > 1 && lists.shape[0] == outer && lists.shape[1] == inner && lists.shape[3] == 1;
  };
  if (is(a.batch(), a.q.shape[2]) || is(tokens, 1)) return lists;
  throw InputError(
      "indices has shape {}, but should be [B, Sq, K] = [{}, {}, any]{}, with one list for all heads; "
      "if it holds no key lists, pass --ignore indices",
      given.ShapeText(), a.batch(), a.q.shape[2], packed ? " or [tokens, K]" : "");
}

Tensor ReadKeyLists(Contents& contents, const Attention& a, Form form) {
  if (form == Form::kSparse) throw InputError("a recording of form sparse takes no tensor 'indices'");
  const Tensor given = ListsAsGiven(contents, a, IsPacked(form));
  const bool by_token = given.shape[0] != a.batch() || given.shape[1] != a.q.shape[2];
  const Tensor lists =
      Tensor::Uninitialized(DType::kI32, {a.batch(), a.q.shape[2], std::max<int64_t>(given.shape[2], 1)});
  std::fill_n(reinterpret_cast<int32_t*>(lists.data), lists.Count(), -1);
  std::vector<double> keys(given.shape[2]);
  for (int64_t b = 0, start = 0; b < a.batch(); start += a.QLen(b++)) {
    if (by_token && contents.Has("cu_seqlens_q")) start = static_cast<int64_t>(contents.Get("cu_seqlens_q").Get(b));
    for (int64_t i = 0; i < a.QLen(b); ++i) {
      for (int64_t n = 0; n < std::ssize(keys); ++n) {
        keys[n] = by_token ? given.Get(start + i, 0, n) : given.Get(b, i, n);
        if (keys[n] < -1 || keys[n] >= static_cast<double>(a.k.shape[2])) {
          throw InputError(
              "indices gives query {} of sequence {} the key {}, but keys count from 0 in each sequence, "
              "which has at most {}, and -1 is padding",
              i, b, keys[n], a.k.shape[2]);
        }
        Store(DType::kI32, lists.At(b, i, n), keys[n]);
      }
      std::ranges::sort(keys);
      if (const auto twice = std::adjacent_find(std::ranges::lower_bound(keys, 0), keys.end()); twice != keys.end())
        throw InputError("indices gives query {} of sequence {} the key {} twice, which could count once or twice", i,
                         b, *twice);
    }
  }
  return lists;
}

}  // namespace

bool AddLatentValues(Arrays& arrays) {
  const auto text = arrays.metadata.find("head_dim_v");
  const std::optional<int64_t> width = text == arrays.metadata.end() ? std::nullopt : LatentWidth(text->second);
  if (!width || arrays.tensors.contains("v") || arrays.tensors.contains("v_cache")) return false;
  for (const std::string ending : {"", "_cache", "_cache_after"}) {
    const auto k = arrays.tensors.find("k" + ending);
    if (k == arrays.tensors.end()) continue;
    const int axis = k->second.rank - 1;
    if (*width > k->second.shape[axis])
      throw InputError("head_dim_v is {}, but {} has only {} channels", *width, k->first, k->second.shape[axis]);
    arrays.tensors["v" + ending] = k->second.Slice(axis, 0, *width).As(k->second.dtype);
  }
  const auto encoded = static_cast<Encoded>(GetField("kv_dtype").Parse(arrays.metadata.at("kv_dtype")));
  if (encoded == Encoded::kNo) return true;
  for (const std::string ending : {"_descale", "_descale_after", "_global_scale"}) {
    const auto k = arrays.tensors.find("k" + ending);
    if (k == arrays.tensors.end()) continue;
    const int axis = k->second.rank - 1;
    const int64_t all = k->second.shape[axis], block = ending == "_global_scale" ? 1 : BlockOf(encoded);
    arrays.tensors.emplace("v" + ending, k->second.Slice(axis, 0, block > 1 ? std::min(*width / block, all) : all));
  }
  return true;
}

void ReadOptionTensors(Contents& contents, Call& call) {
  Attention& a = call.attention;
  if (contents.Has("alibi_slopes")) a.alibi_slopes = PerHead(contents, "alibi_slopes", a, true);
  if (contents.Has("sinks")) a.sinks = PerHead(contents, "sinks", a, false);
  if (contents.Has("indices")) a.indices = ReadKeyLists(contents, a, call.storage.form);
  const std::optional<int64_t> width = LatentWidth(contents.Text("head_dim_v"));
  if (!width) return;
  if (*width != a.v_dim()) throw InputError("head_dim_v is {}, but V has {} channels", *width, a.v_dim());
  // Beside a V of its own, it only repeats that width.
  call.storage.v_in_k =
      *width <= a.head_dim() && HashScales(a.v_scales, HashElements(a.v)) ==
                                    HashScales(a.k_scales.Channels(*width), HashElements(a.k.Slice(3, 0, *width)));
}

}  // namespace attnfuzz
