#include "cases/files/names.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "cases/words.h"

namespace attnfuzz {
namespace {

struct KnownName {
  std::string name;
  bool is_tensor;
  std::vector<std::string_view> elsewhere;  // What libraries call it.
};

const std::vector<KnownName>& KnownNames() {
  static const std::vector<KnownName> kNames = {
      {"q", true, {"query"}},
      {"k", true, {"key"}},
      {"v", true, {"value"}},
      {"out", true, {"o", "output", "result"}},
      {"lse", true, {"softmax_lse", "logsumexp"}},
      {"mask", true, {"attn_mask", "attention_mask", "atten_mask", "attn_bias", "bias"}},
      {"q_lens", true, {"q_seqlens", "seqused_q", "actual_seq_lengths"}},
      {"kv_lens", true, {"kv_seqlens", "cache_seqlens", "seqused_k", "seq_lens", "actual_seq_lengths_kv"}},
      {"cu_seqlens_q", true},
      {"cu_seqlens_k", true},
      {"k_cache", true, {"key_cache"}},
      {"v_cache", true, {"value_cache"}},
      {"k_cache_after", true},
      {"v_cache_after", true},
      {"block_table", true, {"page_table"}},
      {"blocks", true},
      {"form", false},
      {"layout", false, {"input_layout"}},
      {"dtype", false},
      {"scale", false, {"sm_scale", "softmax_scale", "scaling", "scale_value"}},
      {"causal", false, {"is_causal"}},
      {"window_left", false, {"window", "window_size", "sliding_window"}},
      {"window_right", false},
      {"window_align", false},
      {"block_q", false},
      {"block_k", false},
      {"start_pos", false},
      {"q_heads", false},
      {"kernel", false},
      {"allow", false, {"allowances"}},
      {"empty_rows", false},
      {"attnfuzz_case", false},
  };
  return kNames;
}

const KnownName* Find(const std::string& name) {
  const auto found = std::ranges::find(KnownNames(), name, &KnownName::name);
  return found == KnownNames().end() ? nullptr : &*found;
}

bool Resembles(const std::string& name, const KnownName& known) {
  if (std::ranges::count(known.elsewhere, name) > 0) return true;
  if (name == "q_len" || name == "kv_len" || name == "kv_heads") return false;  // Notes on sizes that the shapes give.
  const size_t slips = known.name.size() >= 9 ? 2 : known.name.size() >= 3 ? 1 : 0;
  return name.size() <= known.name.size() + slips && EditDistance(name, known.name) <= slips;
}

void CheckSpelling(const Arrays& arrays, const std::string& name, bool is_tensor) {
  for (const KnownName& known : KnownNames()) {
    if (arrays.tensors.contains(known.name) || arrays.metadata.contains(known.name)) continue;
    // A setting may come as an array, but text is never a tensor.
    if ((is_tensor || !known.is_tensor) && Resembles(name, known)) {
      throw InputError(
          fmt::format("unknown {} '{}'; did you mean '{}'?", is_tensor ? "tensor" : "metadata", name, known.name));
    }
  }
}

void Override(Arrays& arrays, const std::string& name, const std::string& text) {
  if (const KnownName* known = Find(name); known == nullptr || known->is_tensor) {
    std::vector<std::string> settings;
    for (const KnownName& setting : KnownNames()) {
      if (!setting.is_tensor) settings.push_back(setting.name);
    }
    throw InputError(fmt::format("a recording has no setting '{}'{}", name, Suggestion(name, settings)));
  }
  arrays.tensors.erase(name);
  arrays.unreadable.erase(name);
  arrays.metadata[name] = text;
}

}  // namespace

Arrays KnownArrays(Arrays arrays, const Metadata& overrides) {
  for (const auto& [name, text] : overrides) Override(arrays, PlainName(name), text);
  for (const auto& [name, reason] : arrays.unreadable) {
    if (Find(name) != nullptr || name == "metadata") throw InputError(fmt::format("'{}' {}", name, reason));
  }
  Arrays kept;
  for (const auto& [name, text] : arrays.metadata) {
    if (const KnownName* known = Find(name); known == nullptr) {
      CheckSpelling(arrays, name, false);
    } else if (!known->is_tensor) {
      kept.AddText(name, std::string(Trim(text)));
    } else if (!arrays.tensors.contains(name) && Lower(text) != "none") {
      throw InputError(fmt::format("{} must be a tensor with at least one axis, not the metadata '{}'", name, text));
    }
  }
  for (const auto& [name, tensor] : arrays.tensors) {
    if (const KnownName* known = Find(name); known == nullptr) {
      CheckSpelling(arrays, name, true);
    } else if (known->is_tensor) {
      kept.tensors[name] = tensor;
    } else if (tensor.Count() == 1) {
      kept.AddText(name, fmt::to_string(tensor.Get(0)));
    } else {
      throw InputError(fmt::format("{} must be one value, not an array of shape {}", name, tensor.ShapeText()));
    }
  }
  return kept;
}

}  // namespace attnfuzz
