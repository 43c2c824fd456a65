#include "search/feedback.h"

#include <algorithm>
#include <cmath>

#include "base/errors.h"
#include "base/words.h"
#include "search/classes.h"

namespace attnfuzz {
namespace {

template <typename... Parts>
uint64_t Key(uint64_t key, Parts... parts) {
  ((key = SubKey(key, static_cast<int64_t>(parts))), ...);
  return key;
}

int64_t Octave(int64_t size) { return static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(size))); }

// Octaves up to a half, then ever finer steps toward 1.
int64_t RatioStep(double ratio) {
  if (ratio < 0.5) return std::max(std::ilogb(ratio + 1e-30), -12);
  return std::min(-std::ilogb(std::max(1 - ratio, 1e-3)), 8);
}

}  // namespace

Feedback Feedback::Parse(const std::string& text) {
  Feedback feedback{false, false, false};
  for (const std::string& name : Split(Lowercase(text), ", ")) {
    if (name == "none") continue;
    if (name != "error" && name != "shape" && name != "edges")
      throw InputError("--feedback takes error, shape, edges or none, not '{}'", name);
    (name == "error" ? feedback.error : name == "shape" ? feedback.shape : feedback.edges) = true;
  }
  return feedback;
}

void Feedback::Reward(std::vector<uint16_t>& earned, size_t kernel, const Case& c, const Result& result) const {
  constexpr size_t kHalf = kCounters / 2;
  const auto mark = [&](uint64_t key) { earned.push_back(key % kHalf); };
  if (error && result.verdict == Verdict::kPass) {
    // All the steps below count as reached too, so only a higher one is news.
    const uint64_t kind =
        Key(kernel, c.dtype, Octave(c.kv_len) / 3, c.mask != MaskKind::kNone, c.IsQuantized() + 2 * c.backward);
    for (int64_t step = RatioStep(result.figures.ratio); step >= -12; --step) mark(Key(kind, step));
    for (int64_t step = RatioStep(result.figures.row_ratio); result.figures.row_ratio > 0 && step >= -12; --step)
      mark(Key(~kind, step));
  }
  // Where there are paths to follow, these would only dilute them.
  if (shape && (!edges || result.coverage.empty())) {
    const std::vector<size_t> classes = Members(ClassesOf(c));
    for (size_t b = 0; b < classes.size(); ++b)
      for (size_t a = 0; a < b; ++a) mark(kernel * 7919 + classes[b] * (classes[b] - 1) / 2 + classes[a] + 1);
  }
  // A loop's count only repeats what the sizes say, so an edge is either hit or not.
  for (const uint32_t hit : edges ? std::span(result.coverage) : std::span<const uint32_t>()) {
    earned.push_back(kHalf + ((hit >> 8) + kernel * 7919) % kHalf);
  }
}

}  // namespace attnfuzz
