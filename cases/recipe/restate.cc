#include "cases/recipe/restate.h"

#include "cases/values/masks.h"

namespace attnfuzz {
namespace {

constexpr int64_t kMaxFoldedElements = int64_t{1} << 28;
constexpr int64_t kBatchAxis = 1, kHeadAxis = 2;

bool IsRagged(const Case& c) { return !c.q_lens.empty() || !c.kv_lens.empty(); }

// The forms that can hold the same sequences.
std::vector<Form> OtherForms(const Case& c) {
  using enum Form;
  if (c.storage.invalid != Invalid::kNone) return {};
  if (c.storage.form == kDecode && !IsRagged(c)) return {kDense};
  if (c.storage.form != kDense || c.storage.kv_shared != Shared::kNone) return {};
  std::vector<Form> forms = {kPadded};
  if (c.q_len == 1) forms.push_back(kDecode);
  if (c.q_len <= c.kv_len) forms.push_back(kCache);
  if (c.mask == MaskKind::kNone) forms.insert(forms.end(), {kPacked, kPaged});
  return forms;
}

// Other ways to say which keys are visible, with no new mask.
std::vector<Case> SameVisibility(const Case& c) {
  std::vector<Case> cases = {c};
  if (c.options.causal != Causal::kNone && c.q_len == c.kv_len && c.q_lens == c.kv_lens && c.steps.empty()) {
    cases.emplace_back(c).options.causal =
        c.options.causal == Causal::kTopLeft ? Causal::kBottomRight : Causal::kTopLeft;
  }
  if (c.options.causal != Causal::kTopLeft && c.q_len == 1 && !c.options.HasWindow() && c.steps.empty())
    cases.emplace_back(c).options.causal = c.options.causal == Causal::kNone ? Causal::kBottomRight : Causal::kNone;
  return cases;
}

std::vector<Case> Folded(const Case& c) {
  const bool sparse = c.storage.form == Form::kSparse;
  const bool has_rule =
      c.options.causal != Causal::kNone || c.options.HasWindow() || sparse || c.mask != MaskKind::kNone;
  if (!has_rule || IsPacked(c.storage.form)) return {};
  Case folded = c;
  folded.options.causal = Causal::kNone;
  folded.options.window_left = folded.options.window_right = -1;
  if (sparse) folded.storage.form = IsRagged(c) ? Form::kPadded : Form::kDense;
  int64_t same_along = sparse                      ? 0
                       : c.mask == MaskKind::kNone ? kBatchAxis | kHeadAxis
                                                   : c.mask_broadcast & (kBatchAxis | kHeadAxis);
  if (IsRagged(c)) same_along &= ~kBatchAxis;

  std::vector<Case> cases;
  for (const MaskKind kind : {MaskKind::kBool, MaskKind::kAdditive}) {
    if (kind == MaskKind::kBool && c.mask == MaskKind::kAdditive) continue;
    for (const int64_t broadcast : {same_along, int64_t{0}}) {
      folded.mask = kind;
      folded.mask_broadcast = broadcast;
      folded.storage.mask_expand = false;
      const auto shape = MaskShape(folded);
      if (shape[0] * shape[1] * shape[2] * shape[3] > kMaxFoldedElements) continue;
      cases.push_back(folded);
      if (kind == MaskKind::kBool || c.mask == MaskKind::kAdditive) continue;
      // 0 and -infinity are exact in any type.
      for (const MaskType type : {MaskType::kF32, MaskType::kF16}) cases.emplace_back(folded).mask_dtype = type;
    }
  }
  return cases;
}

std::optional<Case> InSomeLayout(Case c, const Domain& domain) {
  for (const Layout layout : {c.storage.layout, Layout::kBHSD, Layout::kBSHD, Layout::kBSH}) {
    c.storage.layout = layout;
    Normalize(c);
    if (domain.Contains(c)) return c;
  }
  return std::nullopt;
}

std::optional<Case> InSomeForm(const Case& c, const Domain& domain) {
  if (auto restated = InSomeLayout(c, domain)) return restated;
  static const Field& kForm = GetField("form");
  if (domain.Allows(kForm, kForm.get(c))) return std::nullopt;
  for (const Form form : OtherForms(c)) {
    Case moved = c;
    moved.storage.form = form;
    for (const int64_t page_size : {16, 128, 256}) {
      moved.storage.page_size = page_size;
      if (auto restated = InSomeLayout(moved, domain)) return restated;
      if (form != Form::kPaged) break;
    }
  }
  return std::nullopt;
}

Tensor FoldMask(const Attention& attention, const Case& restated) {
  std::vector<int64_t> shape = MaskShape(restated);
  shape[2] = attention.q.shape[2];
  shape[3] = attention.k.shape[2];
  Tensor mask = Tensor::Uninitialized(MaskDType(restated), shape);
  std::vector<double> bias(shape[3]);
  for (int64_t row = 0; attention.batch() * attention.q_heads() > 0 && row < shape[0] * shape[1] * shape[2]; ++row) {
    const int64_t b = row / shape[2] / shape[1], h = row / shape[2] % shape[1], i = row % shape[2];
    attention.Bias(b, h, i, {0, shape[3]}, bias.data());
    for (int64_t j = 0; j < shape[3]; ++j)
      Store(mask.dtype, mask.At(b, h, i, j), mask.dtype == DType::kBool ? bias[j] == 0 : bias[j]);
  }
  return mask;
}

}  // namespace

std::optional<Case> Restate(const Case& c, const Domain& domain) {
  if (domain.Contains(c)) return c;
  if (!c.before.empty()) {
    Case last = c;
    last.before.clear();
    std::optional<Case> restated = Restate(last, domain);
    for (const Case& earlier : c.before) {
      const auto call = restated ? Restate(earlier, domain) : std::nullopt;
      if (!call) return std::nullopt;
      restated->before.push_back(*call);
    }
    return domain.Contains(*restated) ? restated : std::nullopt;
  }
  for (const auto restate : {SameVisibility, Folded}) {
    for (const Case& candidate : restate(c))
      if (auto restated = InSomeForm(candidate, domain)) return restated;
  }
  return std::nullopt;
}

Call RestateCall(const Call& call, const Case& c, const Case& restated) {
  Call result = call;
  result.storage = restated.storage;
  if (restated.storage.form == c.storage.form) result.storage.capacity = call.storage.capacity;  // A step's own.
  Attention& attention = result.attention;
  attention.options = restated.options;
  const bool dropped_rule = (c.options.causal != Causal::kNone && restated.options.causal == Causal::kNone) ||
                            c.options.HasWindow() != restated.options.HasWindow() ||
                            (c.storage.form == Form::kSparse && restated.storage.form != Form::kSparse);
  const bool new_mask = restated.mask != c.mask || restated.mask_broadcast != c.mask_broadcast;
  // One query that sits at the last key loses nothing with its causal rule.
  const bool idle_rule = c.options.causal == Causal::kBottomRight && c.q_len == 1 && c.steps.empty() &&
                         !c.options.HasWindow() && (!call.attention.blocks || restated.storage.form == Form::kSparse);
  if (restated.mask != MaskKind::kNone && (new_mask || (dropped_rule && !idle_rule))) {
    attention.mask = FoldMask(call.attention, restated);
    attention.blocks = {};
    attention.block_q = attention.block_k = 0;
  }
  return result;
}

}  // namespace attnfuzz
