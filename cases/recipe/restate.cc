#include "cases/recipe/restate.h"

#include <algorithm>
#include <set>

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
  if (c.backward) return {kPadded, kPacked};
  std::vector<Form> forms = {kPadded};
  if (c.q_len == 1) forms.push_back(kDecode);
  if (c.q_len <= c.kv_len && !c.IsQuantized()) forms.push_back(kCache);
  forms.insert(forms.end(), {kPacked, kPaged});
  return forms;
}

// Other ways to say which keys are visible, with no new mask.
std::vector<Case> SameVisibility(const Case& c) {
  std::vector<Case> cases = {c};
  if (c.options.causal != Causal::kNone && c.q_len == c.kv_len && c.q_lens == c.kv_lens && c.steps.empty()) {
    cases.emplace_back(c).options.causal =
        c.options.causal == Causal::kTopLeft ? Causal::kBottomRight : Causal::kTopLeft;
  }
  if (c.options.causal != Causal::kTopLeft && c.q_len == 1 && !c.UsesPositions() && c.steps.empty())
    cases.emplace_back(c).options.causal = c.options.causal == Causal::kNone ? Causal::kBottomRight : Causal::kNone;
  return cases;
}

// Whether a mask of that type holds the case's ALiBi. Every kernel rounds that bias to f32, and the budget pays for it.
// A narrower type must hold it exactly: up to 8 heads, the usual slopes are powers of two.
bool HoldsAlibi(const Case& c, DType mask) {
  if (mask == DType::kF32 || mask == DType::kBool) return mask == DType::kF32;
  return c.alibi == Alibi::kUsual && c.q_heads <= 8 && c.mask != MaskKind::kAdditive &&
         std::max(c.q_len, c.kv_len) <= (mask == DType::kF16 ? 2048 : 256);
}

// `folded` is `c` without the rules that a mask is to take over. Adds it with each mask that can.
void AddMasked(const Case& c, Case folded, std::vector<Case>& cases) {
  const bool adds_alibi = c.alibi != folded.alibi;
  int64_t same_along = c.storage.form == Form::kSparse ? 0
                       : c.mask == MaskKind::kNone     ? kBatchAxis | kHeadAxis
                                                       : c.mask_broadcast & (kBatchAxis | kHeadAxis);
  if (IsRagged(c) || c.indices != KeyLists::kNone || (adds_alibi && c.alibi == Alibi::kPerSequence))
    same_along &= ~kBatchAxis;
  if (adds_alibi) same_along &= ~kHeadAxis;

  for (const MaskKind kind : {MaskKind::kBool, MaskKind::kAdditive}) {
    if (kind == MaskKind::kBool && c.mask == MaskKind::kAdditive) continue;
    for (const int64_t broadcast : {same_along, int64_t{0}}) {
      folded.mask = kind;
      folded.mask_broadcast = broadcast;
      folded.storage.mask_expand = false;
      const auto shape = MaskShape(folded);
      if (shape[0] * shape[1] * shape[2] * shape[3] > kMaxFoldedElements) continue;
      // 0 and -infinity are exact in any type, and the case's own bias is in its own and in f32.
      for (const MaskType type : {c.mask_dtype, MaskType::kF32, MaskType::kF16}) {
        folded.mask_dtype = type;
        const bool is_exact =
            c.mask != MaskKind::kAdditive || type == c.mask_dtype || (adds_alibi && type == MaskType::kF32);
        if (is_exact && (!adds_alibi || HoldsAlibi(c, MaskDType(folded)))) cases.push_back(folded);
        if (kind == MaskKind::kBool) break;
      }
    }
  }
}

std::vector<Case> Folded(const Case& c) {
  const bool sparse = c.storage.form == Form::kSparse;
  const bool has_rule = c.options.causal != Causal::kNone || c.UsesPositions() || sparse || c.mask != MaskKind::kNone ||
                        c.indices != KeyLists::kNone;
  if (!has_rule) return {};
  Case folded = c;
  folded.options.window_align = c.options.Alignment();
  folded.options.window_left = folded.options.window_right = -1;
  folded.options.chunk = 0;
  folded.indices = KeyLists::kNone;
  if (sparse) folded.storage.form = IsRagged(c) ? Form::kPadded : Form::kDense;

  // The kernel's own ALiBi is tried first. Its causal rule stays only if it cannot do without one.
  std::vector<Case> cases;
  for (const Alibi alibi : std::set<Alibi, std::greater<>>{c.alibi, Alibi::kNone}) {
    for (const Causal causal : std::set{Causal::kNone, c.options.causal}) {
      folded.alibi = alibi;
      folded.options.causal = causal;
      AddMasked(c, folded, cases);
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
  static const Field &kForm = GetField("form"), &kLatent = GetField("v_in_k"), &kScalesPer = GetField("scales_per");
  if (kScalesPer.AppliesTo(c) && c.scales_per == ScalesPer::kTensor && !domain.Allows(kScalesPer, 0)) {
    Case repeated = c;  // Every head gets the one scale.
    repeated.scales_per = ScalesPer::kHead;
    return InSomeForm(repeated, domain);
  }
  if (c.storage.v_in_k && !domain.Allows(kLatent, 1)) {  // V gets memory of its own.
    Case apart = c;
    apart.storage.v_in_k = false;
    return InSomeForm(apart, domain);
  }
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

Tensor FoldMask(Attention attention, const Case& restated) {
  if (restated.alibi != Alibi::kNone) attention.alibi_slopes = {};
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
    for (const Case& candidate : restate(c)) {
      // Whatever its recipe says, an additive mask hides what is folded into it with -inf.
      const bool has_infinities = restate == Folded && candidate.mask == MaskKind::kAdditive;
      if (has_infinities && !domain.Allows(GetField("mask_hidden"), 0)) continue;
      if (auto restated = InSomeForm(candidate, domain)) return restated;
    }
  }
  return std::nullopt;
}

Call RestateCall(const Call& call, const Case& c, const Case& restated) {
  Call result = call;
  result.storage = restated.storage;
  if (restated.storage.form == c.storage.form) result.storage.capacity = call.storage.capacity;  // A step's own.
  Attention& attention = result.attention;
  attention.options = restated.options;
  for (const OperandMembers& operand : kOperands) {
    Scales& scales = attention.*operand.scales;
    if (scales) scales.per = std::max(scales.per, restated.scales_per);
  }
  const bool dropped_rule = c.options.HasWindow() != restated.options.HasWindow() ||
                            c.options.chunk != restated.options.chunk || c.indices != restated.indices ||
                            c.alibi != restated.alibi ||
                            (c.storage.form == Form::kSparse && restated.storage.form != Form::kSparse);
  // One query that sits at the last key loses nothing with its causal rule.
  const bool is_idle = c.options.causal == Causal::kBottomRight && c.q_len == 1 && c.steps.empty();
  const bool dropped_causal = c.options.causal != Causal::kNone && restated.options.causal == Causal::kNone && !is_idle;
  const bool new_mask = restated.mask != c.mask || restated.mask_broadcast != c.mask_broadcast;
  if (restated.mask != MaskKind::kNone && (new_mask || dropped_rule || dropped_causal)) {
    attention.mask = FoldMask(call.attention, restated);
    attention.blocks = attention.indices = {};
    attention.block_q = attention.block_k = 0;
    if (restated.alibi == Alibi::kNone) attention.alibi_slopes = {};
  }
  return result;
}

}  // namespace attnfuzz
