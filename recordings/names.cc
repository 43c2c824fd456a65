#include "recordings/names.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/words.h"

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
      {"window_left",
       false,
       {"window", "window_size", "sliding_window", "window_size_left", "local_window_size", "pre_tokens"}},
      {"window_right", false, {"window_size_right", "next_tokens"}},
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

// An option of real kernels that changes the answer, and that the oracle does not have.
struct Unmodelled {
  const char* what;
  std::vector<std::string_view> endings;  // Of its names, each a whole word or more.
  double neutral = std::nan("");          // The value that switches it off, if one does.
};

const Unmodelled* UnmodelledOption(const std::string& name) {
  static const std::vector<Unmodelled> kOptions = {
      {"soft-capping", {"softcap", "soft_cap", "softcapping", "logit_cap", "logits_cap", "softcap_val"}, 0},
      {"attention sinks", {"sink", "sinks", "sink_logits", "s_aux", "softmax_offset"}, -HUGE_VAL},
      {"dropout", {"dropout", "dropout_p", "dropout_rate", "dropout_prob", "dropout_probability"}, 0},
      {"dropout", {"keep_prob"}, 1},
      {"ALiBi", {"alibi", "slopes", "alibi_slope"}, 0},
      {"a bias besides `mask`", {"bias", "pse", "pse_shift"}, 0},
      {"a mask besides `mask`", {"mask", "segment_ids", "topk_indices"}},
      {"a scale of quantized values",
       {"descale", "descale_q", "descale_k", "descale_v", "q_scale", "k_scale", "v_scale", "kv_scale", "o_scale",
        "out_scale", "output_scale", "query_scale", "key_scale", "value_scale", "q_scales", "k_scales", "v_scales",
        "dequant_scale", "antiquant_scale"},
       1},
      {"a zero point of quantized values", {"zero_point", "antiquant_offset"}, 0},
      {"rotary embeddings", {"rotary_cos", "rotary_sin", "cos_cache", "sin_cache"}},
      {"a second part of Q and K", {"qv", "q_pe", "k_pe", "q_rope", "k_rope"}},
      {"attention in chunks", {"attention_chunk", "attention_chunk_size"}, 0},
      {"left padding", {"cache_leftpad", "leftpad_k"}, 0},
      {"an index into the caches", {"cache_batch_idx", "kv_batch_idx"}},
  };
  const auto ends_so = [&](std::string_view ending) {
    return name == ending || name.ends_with(fmt::format("_{}", ending));
  };
  const auto found = std::ranges::find_if(
      kOptions, [&](const Unmodelled& option) { return std::ranges::any_of(option.endings, ends_so); });
  return Find(name) != nullptr || found == kOptions.end() ? nullptr : &*found;
}

[[noreturn]] void Refuse(const std::string& name, const Unmodelled& option) {
  throw InputError(
      fmt::format("'{0}' stands for {1}, which changes the answer and cannot be judged; if the kernel never got it, "
                  "pass --ignore {0}",
                  name, option.what));
}

// What `export` writes beside the inputs.
bool IsExported(const std::string& name) {
  return name == "answer" || name == "answer_lse" || name == "budget" || name == "budget_lse" || name == "budget_row";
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

void RefuseUnmodelled(const Arrays& arrays) {
  for (const auto& [name, text] : arrays.metadata) {
    const std::string word = Lowercase(Trim(text));
    const Unmodelled* option = UnmodelledOption(name);
    const bool is_off = word.empty() || word == "none" || word == "null" || word == "false" || word == "no";
    if (option != nullptr && !is_off && ParseNumber(word) != option->neutral) Refuse(name, *option);
  }
  for (const auto& [name, tensor] : arrays.tensors) {
    const Unmodelled* option = UnmodelledOption(name);
    for (int64_t n = 0; option != nullptr && n < tensor.Count(); ++n) {
      if (Load(tensor.dtype, tensor.data + n * SizeOf(tensor.dtype)) != option->neutral) Refuse(name, *option);
    }
  }
  for (const auto& [name, reason] : arrays.unreadable) {
    if (const Unmodelled* option = UnmodelledOption(name)) Refuse(name, *option);
  }
}

Arrays KnownArrays(Arrays arrays, const Metadata& overrides, std::vector<std::string>& ignored) {
  for (const auto& [name, text] : overrides) Override(arrays, PlainName(name), text);
  for (const auto& [name, reason] : arrays.unreadable) {
    if (Find(name) != nullptr || name == "metadata") throw InputError(fmt::format("'{}' {}", name, reason));
    ignored.push_back(name);
  }
  Arrays kept;
  for (const auto& [name, text] : arrays.metadata) {
    if (const KnownName* known = Find(name); known == nullptr) {
      CheckSpelling(arrays, name, false);
      ignored.push_back(name);
    } else if (!known->is_tensor) {
      kept.AddText(name, std::string(Trim(text)));
    } else if (!arrays.tensors.contains(name) && Lowercase(text) != "none") {
      throw InputError(fmt::format("{} must be a tensor with at least one axis, not the metadata '{}'", name, text));
    }
  }
  for (const auto& [name, tensor] : arrays.tensors) {
    if (const KnownName* known = Find(name); known == nullptr) {
      CheckSpelling(arrays, name, true);
      if (!IsExported(name)) ignored.push_back(name);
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
