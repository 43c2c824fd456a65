#include "search/generator.h"

#include <algorithm>

#include "search/draws.h"

namespace attnfuzz {
namespace {

constexpr int kAttempts = 8;
constexpr double kLargestWork = 0x1p36;  // Whatever the domain asks for.
constexpr double kMostPaddedWork = 1e8;
constexpr double kQuantizedShare = 0.25;  // Of the forward cases of a kernel that takes the plain types too.
constexpr double kBackwardShare = 0.6;    // Of those that could have a backward pass, likewise.

void DrawDType(Case& c, Random& random) { c.dtype = random.OneOf({DType::kF32, DType::kF16, DType::kBF16}); }

void DropSomeOption(Case& c, Random& random) {
  std::vector<const Field*> used;
  for (const Field& field : Fields()) {
    if (field.Is(Field::kOptIn) && !field.IsDefault(c)) used.push_back(&field);
  }
  if (used.empty()) return;
  const Field& field = *random.Among(used);
  field.set(c, field.Default(c));
}

int64_t* LargestSize(Case& c) {
  return std::ranges::max({&c.kv_len, &c.q_len, &c.batch, &c.kv_heads}, {}, [](const int64_t* size) { return *size; });
}

// A kernel may pad every sequence to the longest lengths that it is told. Far more Work than the case shows would upset
// the shares of time, and could pass for a hang.
void LimitSpareSeqlen(Case& c) {
  for (int64_t& spare = c.storage.spare_seqlen; spare > 1; spare /= 2) {
    Case padded = c;
    padded.q_len += spare;
    padded.kv_len += spare;
    if (Work(padded) <= std::max(4 * Work(c), kMostPaddedWork)) return;
  }
}

}  // namespace

Generator::Generator(Domain domain, ParamChoices params) : domain_(std::move(domain)), params_(std::move(params)) {
  const Field& form = GetField("form");
  for (size_t n = 0; n < form.words.size(); ++n) {
    // Most kernels have the most paths for the dense form, so it is drawn more often.
    if (domain_.Allows(form, static_cast<double>(n))) forms_.insert(forms_.end(), n == 0 ? 2 : 1, static_cast<Form>(n));
  }
  const Field& encoding = GetField("kv_dtype");
  takes_backward_ = domain_.Allows(GetField("backward"), 1);
  takes_plain_ = domain_.Allows(encoding, 0);
  for (int n = 1; n < kEncodedCount; ++n)
    if (domain_.Allows(encoding, n)) encodings_.push_back(static_cast<Encoded>(n));
}

// It is no OptionDraw, since blocks round the head sizes, also those of a case that then loses its encoding.
void Generator::DrawEncoding(Case& c, Random& random, double chance) const {
  if (encodings_.empty() || (takes_plain_ && (c.backward || !random.Chance(chance)))) return;
  c.kv_dtype = random.Among(encodings_);
  DrawScales(c, random);
  Normalize(c);
}

void Generator::DrawPass(Case& c, Random& random) const {
  if (!takes_backward_ || !HasBackward(c.storage.form) || c.IsQuantized()) return;
  c.backward = random.Chance(kBackwardShare);
  if (c.backward) DrawDoutStrides(c, random);
}

void Generator::DrawParams(Case& c, Random& random) const {
  c.params.clear();
  for (const auto& [name, values] : params_) c.params[name] = random.Among(values);
  for (Case& earlier : c.before) earlier.params = c.params;
}

std::optional<Case> Generator::Finish(Case c, Random& random) const {
  LimitSpareSeqlen(c);
  return domain_.Project(c, random) && Work(c) <= kLargestWork ? std::optional(std::move(c)) : std::nullopt;
}

std::optional<Case> Generator::Complete(Case c, Random& random) const {
  DrawParams(c, random);
  return Finish(std::move(c), random);
}

std::optional<Case> Generator::Draw(Random& random, double max_work) const {
  std::optional<Case> cheapest;
  for (int attempt = 0; !forms_.empty() && attempt < (cheapest ? kAttempts : 8 * kAttempts); ++attempt) {
    Case c;
    c.storage.form = random.Among(forms_);
    DrawDType(c, random);
    DrawPass(c, random);
    DrawShape(c, random, max_work);
    DrawFormOptions(c, random);
    // Options come alone, in pairs and in crowds.
    const double crowding = random.OneOf({0.3, 1.0, 1.0, 2.0});
    for (const OptionDraw& option : OptionDraws().first(OptionDraws().size() - 1))
      if (random.Chance(crowding * option.chance)) option.draw(c, random);
    DrawEncoding(c, random, kQuantizedShare);
    FitWork(c, random, 2 * max_work, LargestSize(c));
    if (!domain_.Project(c, random)) continue;
    DrawValues(c, random);  // After the sizes are final, since patterns aim at them.
    if (random.Chance(crowding * OptionDraws().back().chance)) OptionDraws().back().draw(c, random);
    const std::optional<Case> finished = Complete(std::move(c), random);
    if (finished && Work(*finished) <= 4 * max_work) return finished;
    if (finished && (!cheapest || Work(*finished) < Work(*cheapest))) cheapest = finished;
  }
  return cheapest;
}

std::optional<Case> Generator::Mutate(const Case& parent, Random& random, double max_work) const {
  for (int attempt = 0; !forms_.empty() && attempt < kAttempts; ++attempt) {
    Case c = parent;
    do {
      const double choice = random.Unit();
      if (choice < 0.45) {
        NudgeShape(c, random);
      } else if (choice < 0.65) {
        random.Among(OptionDraws()).draw(c, random);
      } else if (choice < 0.72) {
        DropSomeOption(c, random);
      } else if (choice < 0.78) {
        DrawDType(c, random);
        DrawEncoding(c, random, c.IsQuantized() ? 1 : kQuantizedShare);
      } else if (choice < 0.85) {
        if (random.Chance(0.3)) c.storage.form = random.Among(forms_);
        DrawFormOptions(c, random);
        DrawPass(c, random);
      } else if (choice < 0.9) {
        DrawMaskValues(c, random);
      } else if (choice < 0.95) {
        c.score_gain = std::clamp<int64_t>(c.score_gain + random.Between(-2, 2), -16, 36);
      } else {
        c.seed = random.Between(0, 0x7FFF);
      }
      Normalize(c);
    } while (random.Chance(0.35));
    if (random.Chance(0.5)) DrawValues(c, random);
    if (c.params.size() != params_.size() || random.Chance(0.2)) DrawParams(c, random);
    FitWork(c, random, 2 * max_work);
    std::optional<Case> finished = Finish(std::move(c), random);
    if (finished && *finished != parent && Work(*finished) <= 4 * std::max(max_work, Work(parent))) return finished;
  }
  return std::nullopt;
}

std::optional<Case> Generator::Revalue(const Case& parent, Random& random) const {
  Case c = parent;
  DrawValues(c, random);
  if (random.Chance(0.5)) DrawMaskValues(c, random);
  return Finish(std::move(c), random);
}

}  // namespace attnfuzz
