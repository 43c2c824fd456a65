#include "cases/recipe/case.h"

#include <algorithm>
#include <numeric>

#include "cases/recipe/fields.h"

namespace attnfuzz {
namespace {

// Making, staging and checking one element takes about as long as this many of the oracle's multiply-adds.
constexpr double kWorkPerElement = 12, kWorkPerCode = 20;
// So do the exponential and the budget of one score, and the fixed steps of one row.
constexpr double kWorkPerScore = 32, kWorkPerRow = 400;
constexpr double kWorkPerListedKey = 200;  // To draw it, and to put it in order.
// Gradients double the work, and add this many more turns over the scores, with a key head's rows in sets of this size.
constexpr double kBackwardWork = 2, kBackwardRows = 16;

void FitLengths(std::vector<int64_t>& lengths, int64_t batch, int64_t shortest, int64_t longest) {
  if (lengths.empty()) return;
  const size_t given = lengths.size();
  lengths.resize(batch);
  for (size_t b = 0; b < lengths.size(); ++b) lengths[b] = std::clamp(lengths[b % given], shortest, longest);
  if (!lengths.empty()) *std::ranges::max_element(lengths) = longest;
  if (std::ranges::count(lengths, longest) == batch) lengths.clear();
}

void FitSteps(Case& c) {
  int64_t room = c.storage.form == Form::kCache && c.kv_lens.empty() ? c.kv_len - c.q_len : 0;
  if (c.storage.invalid != Invalid::kNone) room = 0;
  for (auto step = c.steps.rbegin(); step != c.steps.rend(); ++step)
    room -= * step = std::clamp<int64_t>(*step, 0, room);
  std::erase(c.steps, 0);
}

bool HasZeroSize(const Case& c) {
  return std::min({c.batch, c.q_heads, c.kv_heads, c.q_len, c.kv_len, c.head_dim, c.VDim()}) == 0;
}

bool CanShareBuffer(const Case& c) {
  const Storage& storage = c.storage;
  const Placement plain;
  if (HasZeroSize(c) || storage.invalid != Invalid::kNone || storage.k != plain || storage.v != plain) return false;
  if (storage.form == Form::kDense && storage.kv_shared != Shared::kNone) return false;
  if (c.IsQuantized()) return storage.shared_buffer == SharedBuffer::kKv;
  if (storage.shared_buffer != SharedBuffer::kSame)
    return storage.shared_buffer == SharedBuffer::kKv || storage.q == plain;
  const bool has_cache = storage.form == Form::kDecode || storage.form == Form::kCache || storage.form == Form::kPaged;
  return !has_cache && storage.q == plain && storage.spare_keys == 0 && c.recording == 0 && c.q_heads == c.kv_heads &&
         c.q_len == c.kv_len && c.q_lens == c.kv_lens && c.VDim() == c.head_dim;
}

bool BreaksItsRule(const Case& c) {
  if (HasZeroSize(c)) return false;
  const Storage& storage = c.storage;
  switch (storage.invalid) {
    case Invalid::kNone: return false;
    case Invalid::kKvMismatch: return storage.form == Form::kDense;
    case Invalid::kHeads: return storage.form == Form::kDense && c.q_heads % c.kv_heads != 0;
    case Invalid::kPastCapacity:
      return (storage.form == Form::kDecode || storage.form == Form::kCache) && storage.capacity > 0 &&
             storage.capacity < c.kv_len;
  }
  return false;
}

}  // namespace

void Normalize(Case& c) {
  Storage& storage = c.storage;
  const Form form = storage.form;
  if (c.recording == 0) c.origin = {};
  if (form == Form::kDecode) c.q_len = 1;
  if (form == Form::kCache) c.kv_len = std::max(c.kv_len, c.q_len);
  if (const int64_t block = BlockOf(c.kv_dtype); block > 1) {
    for (int64_t* size : {&c.head_dim, &c.v_dim}) *size = *size < 0 ? *size : (*size + block - 1) / block * block;
  }
  if (!BreaksItsRule(c)) storage.invalid = Invalid::kNone;
  if (storage.invalid != Invalid::kHeads) c.kv_heads = c.q_heads == 0 ? 0 : std::gcd(c.q_heads, c.kv_heads);
  if (storage.invalid != Invalid::kPastCapacity && storage.capacity <= c.kv_len) storage.capacity = 0;

  if (form == Form::kDense) c.kv_lens.clear();
  if (form == Form::kDense || form == Form::kDecode || form == Form::kCache) c.q_lens.clear();
  FitLengths(c.q_lens, c.batch, 0, c.q_len);
  FitLengths(c.kv_lens, c.batch, form == Form::kCache ? c.q_len : 0, c.kv_len);
  FitSteps(c);
  if (!CanShareBuffer(c)) storage.shared_buffer = SharedBuffer::kNone;
  if (c.VDim() > c.head_dim || storage.shared_buffer != SharedBuffer::kNone || storage.invalid == Invalid::kKvMismatch)
    storage.v_in_k = false;
  if (!HasBackward(form) || c.IsQuantized() || storage.v_in_k || storage.invalid != Invalid::kNone) c.backward = false;

  if (c.mask == MaskKind::kBool && c.mask_pattern >= MaskPattern::kBias) c.mask_pattern = MaskPattern::kOpen;
  if ((c.mask_dtype == MaskType::kF32 && c.dtype == DType::kF32) ||
      (c.mask_dtype == MaskType::kF16 && c.dtype == DType::kF16)) {
    c.mask_dtype = MaskType::kSame;
  }
  if (form == Form::kPaged && storage.kv_shared != Shared::kBatch) storage.kv_shared = Shared::kNone;
  if (form == Form::kSparse) c.block_k = std::max(c.block_k, c.kv_len / (kNoBlock - 1) + 1);
  if (c.scores == Scores::kNeedleAt) c.needle = std::clamp<int64_t>(c.needle, 0, std::max<int64_t>(c.kv_len - 1, 0));

  // Resetting one field can end another's use, and the table is not in that order.
  for (bool changed = true; changed;) {
    changed = false;
    for (const Field& field : Fields()) {
      if (field.AppliesTo(c) || field.Is(Field::kDerived) || field.IsDefault(c)) continue;
      field.set(c, field.Default(c));
      changed = true;
    }
  }
  if (storage.capacity == c.kv_len) storage.capacity = 0;
  if (c.v_dim == c.head_dim) c.v_dim = -1;
  for (Case& earlier : c.before) {
    earlier.before.clear();
    Normalize(earlier);
  }
}

double Work(const Case& c) {
  const auto real = [](int64_t size) { return static_cast<double>(std::max<int64_t>(size, 1)); };
  const Storage& storage = c.storage;
  const double width = real(c.head_dim + c.VDim()), rows = real(c.batch) * real(c.q_heads) * real(c.q_len);
  const double spare =
      storage.form == Form::kPaged ? 2 * real(storage.page_size) : static_cast<double>(storage.spare_keys);
  const double keys = real(c.batch) * real(c.kv_heads) * (real(std::max(c.kv_len, storage.capacity)) + spare);
  const bool biased = c.mask != MaskKind::kNone || c.alibi != Alibi::kNone;
  double work = rows * real(c.kv_len) * (width + kWorkPerScore * (biased ? 2 : 1)) +
                (rows + keys) * (width * (c.IsQuantized() ? kWorkPerCode : kWorkPerElement) + kWorkPerRow);
  if (c.backward) {
    const double idle_rows = real(c.batch) * real(c.kv_heads) * kBackwardRows / 2;
    work = 2 * work + kBackwardWork * real(c.kv_len) * (rows + idle_rows) * (width + kWorkPerScore);
  }
  if (c.indices != KeyLists::kNone) work += real(c.batch) * real(c.q_len) * real(c.top_k) * kWorkPerListedKey;
  // Each slice of a far tensor touches a page of its own.
  const int far = storage.FarTensors();
  const bool packed = IsPacked(storage.form);
  const double tokens = real(std::max({c.q_len, c.kv_len, storage.capacity}));
  work += far * 5e4 *
          (packed        ? real(c.batch) * tokens
           : c.batch > 1 ? real(c.batch)
                         : std::max(tokens, real(c.q_heads)));

  const double tokens_appended = std::accumulate(c.steps.begin(), c.steps.end(), 0.0);
  work += work * tokens_appended / real(c.q_len) + real(std::ssize(c.steps) + 1) * keys * width;
  for (const Case& earlier : c.before) work += Work(earlier);
  return work;
}

}  // namespace attnfuzz
