// The bits do not depend on where the numbers lie. If every placement gives what the plainest one does, then all agree.
#include <fmt/format.h>

#include <algorithm>

#include "base/words.h"
#include "invariants/invariant.h"

namespace attnfuzz {
namespace {

std::vector<const Field*> PlacementFields() {
  constexpr std::string_view kOthers[] = {"capacity", "spare_keys", "page_size", "page_order", "freed_pages"};
  std::vector<const Field*> fields;
  for (const Field& field : Fields()) {
    if (field.Feature() == "strides" || field.Feature() == "offset" || std::ranges::count(kOthers, field.name) > 0)
      fields.push_back(&field);
  }
  return fields;
}

// The plainest first. A kernel may take neither the default layout nor the default page, nor a cache of just any size.
std::vector<double> PlainValues(const Field& field, const Case& c) {
  if (field.name == "layout") return {0, 1};
  if (field.name == "page_size") return {field.Default(c), 64, 128, 256};
  if (field.name == "capacity") return {field.Default(c), 128 * std::ceil(field.Default(c) / 128)};
  return {field.Default(c)};
}

}  // namespace

std::vector<Relative> PlainlyPlaced(const Original& original) {
  static const std::vector<const Field*> kFields = PlacementFields();
  Relative plain = Again(original, "");
  std::vector<std::string> changes;
  for (const Field* placement : kFields) {
    const Field& field = *placement;
    if (!field.AppliesTo(plain.c)) continue;
    for (const double value : PlainValues(field, plain.c)) {
      if (value == field.get(plain.c)) break;
      Case moved = plain.c;
      field.set(moved, value);
      Normalize(moved);
      if (!original.domain.Contains(moved)) continue;
      plain.c = moved;
      changes.push_back(fmt::format("{}={}", field.name, field.Text(value)));
      break;
    }
  }
  if (changes.empty()) return {};
  plain.text = "with " + Join(changes, " ");
  Reconcile(plain);
  return {plain};
}

}  // namespace attnfuzz
