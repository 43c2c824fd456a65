#include "recordings/names.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/words.h"
#include "cases/outputs.h"

namespace attnfuzz {
namespace {

bool IsRecorded(const KnownName& known) { return known.uses != KnownName::kParameter; }
bool IsAmong(std::string_view name, std::string_view names) { return std::ranges::count(Split(names, " "), name) > 0; }

bool SaysOff(const std::string& word) { return word.empty() || IsAmong(word, "none null false no"); }

const KnownName* Find(const std::string& name) {
  const auto found = std::ranges::find(KnownNames(), name, &KnownName::name);
  return found != KnownNames().end() && IsRecorded(*found) ? &*found : nullptr;
}

const Unmodelled* UnmodelledOption(const std::string& name) {
  const auto ends_so = [&](const std::string& ending) { return name == ending || name.ends_with("_" + ending); };
  for (const Unmodelled& option : UnmodelledOptions())
    if (Find(name) == nullptr && std::ranges::any_of(Split(option.endings, " "), ends_so)) return &option;
  return nullptr;
}

bool Resembles(const std::string& name, const KnownName& known) {
  // These only repeat what the shapes, the types or the caches give.
  if (IsAmong(name, "q_len kv_len kv_heads num_heads num_q_heads n_heads k_new new_k v_new new_v") ||
      name.ends_with("_dtype"))
    return false;
  const bool is_option = known.Is(KnownName::kSetting) || known.name == "sinks" || known.name == "alibi_slopes";
  if (is_option && UnmodelledOption(name) != nullptr) return false;  // Its value decides.
  if (IsAmong(name, known.aliases) || IsAmong(name, known.lookalikes)) return true;
  const size_t slips = known.name.size() >= 9 ? 2 : known.name.size() >= 3 ? 1 : 0;
  return name.size() <= known.name.size() + slips && EditDistance(name, known.name) <= slips;
}

void CheckSpelling(const Arrays& arrays, const std::string& name, bool is_tensor) {
  for (const KnownName& known : KnownNames()) {
    if (!IsRecorded(known) || arrays.tensors.contains(known.name) || arrays.metadata.contains(known.name)) continue;
    // Without one of the two, a gradient or dout is only something else that was saved.
    if (known.name == "dout" ? !HasGradient(arrays) : GradientOf(known.name) && !arrays.tensors.contains("dout"))
      continue;
    // A setting may come as an array, but text is never a tensor.
    if ((is_tensor || known.Is(KnownName::kSetting)) && Resembles(name, known))
      throw InputError("unknown {} '{}'; did you mean '{}'?", is_tensor ? "tensor" : "metadata", name, known.name);
  }
}

[[noreturn]] void Refuse(const std::string& name, const Unmodelled& option) {
  throw InputError(
      "'{0}' stands for {1}, which changes the answer and cannot be judged; if the kernel never got it, "
      "pass --ignore {0}",
      name, option.what);
}

// What `export` writes beside the inputs.
bool IsExported(const std::string& name) {
  const std::vector<std::string> parts = Split(name, "_");
  return !parts.empty() && IsAmong(parts[0], "answer budget") &&
         (parts.size() == 1 || parts[1] == "row" || FindOutput(parts[1]));
}

}  // namespace

bool HasGradient(const Arrays& arrays) {
  return std::ranges::any_of(kGradients, [&](const Output& output) { return arrays.tensors.contains(output.name); });
}

void Override(Arrays& arrays, const std::string& name, const std::string& text) {
  if (const KnownName* known = Find(name); known == nullptr || !known->Is(KnownName::kSetting)) {
    std::vector<std::string> settings;
    for (const KnownName& setting : KnownNames())
      if (setting.Is(KnownName::kSetting)) settings.push_back(setting.name);
    throw InputError("a recording has no setting '{}'{}", name, Suggestion(name, settings));
  }
  arrays.tensors.erase(name);
  arrays.unreadable.erase(name);
  arrays.metadata[name] = text;
}

void RefuseUnmodelled(const Arrays& arrays) {
  for (const auto& [name, text] : arrays.metadata) {
    const std::string word = Lowercase(Trim(text));
    const Unmodelled* option = UnmodelledOption(name);
    const std::optional<double> value = word == "-inf" ? -HUGE_VAL : ParseNumber(word);
    if (option != nullptr && !SaysOff(word) && value != option->neutral) Refuse(name, *option);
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

Arrays KnownArrays(Arrays arrays, std::vector<std::string>& ignored) {
  for (const auto& [name, reason] : arrays.unreadable) {
    if (Find(name) != nullptr || name == "metadata") throw InputError("'{}' {}", name, reason);
    ignored.push_back(name);
  }
  Arrays kept;
  for (const auto& [name, text] : arrays.metadata) {
    if (const KnownName* known = Find(name); known == nullptr) {
      CheckSpelling(arrays, name, false);
      ignored.push_back(name);
    } else if (known->Is(KnownName::kSetting)) {
      kept.AddText(name, std::string(Trim(text)));
    } else if (!arrays.tensors.contains(name) && !SaysOff(Lowercase(Trim(text)))) {
      throw InputError("{} must be a tensor with at least one axis, not the metadata '{}'", name, text);
    }
  }
  for (const auto& [name, tensor] : arrays.tensors) {
    if (const KnownName* known = Find(name); known == nullptr) {
      CheckSpelling(arrays, name, true);
      if (!IsExported(name)) ignored.push_back(name);
    } else if (known->Is(KnownName::kTensor)) {
      kept.tensors[name] = tensor;
    } else if (tensor.Count() == 1) {
      kept.AddText(name, fmt::to_string(tensor.Get(0)));
    } else {
      throw InputError("{} must be one value, not an array of shape {}", name, tensor.ShapeText());
    }
  }
  return kept;
}

}  // namespace attnfuzz
