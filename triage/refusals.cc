#include "triage/refusals.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/words.h"
#include "triage/causes.h"

namespace attnfuzz {
namespace {

constexpr size_t kMaxGroups = 64;
constexpr double kMaxExperimentWork = 1e9;

// One way in which a refused case differs from an accepted one.
struct Difference {
  std::function<void(Case&)> apply;
  std::string opposite;  // The term that rules it out. Empty for a size, whose rule is found by trying.
  const Field* size = nullptr;
};

void SetSize(Case& c, const Field& field, int64_t size) {
  const bool tied = field.name.ends_with("_len") && c.q_len == c.kv_len && c.storage.form != Form::kDecode;
  if (field.name == "q_heads") c.kv_heads = c.kv_heads == c.q_heads ? size : c.kv_heads;
  Steer(c, field, static_cast<double>(size));
  if (tied) c.q_len = c.kv_len = size;
}

// Options come first, and sizes last.
std::vector<Difference> Differences(const Case& accepted, const Case& refused) {
  std::vector<Difference> differences;
  for (const char* name : {"form", "mask"}) {  // First, since other fields depend on them.
    const Field& field = GetField(name);
    const double value = field.get(refused);
    if (value != field.get(accepted))
      differences.push_back({[&field, value](Case& c) { field.set(c, value); }, field.name + "!=" + field.Text(value)});
  }
  if (refused.q_len < refused.kv_len) differences.push_back({[](Case& c) { c.kv_len = 2 * c.q_len; }, "q_len>=kv_len"});
  if (refused.q_len > refused.kv_len) differences.push_back({[](Case& c) { c.q_len = 2 * c.kv_len; }, "q_len<=kv_len"});
  if (refused.options.scale) {
    const float scale = *refused.options.scale > 0 ? 0.3F : *refused.options.scale;
    differences.push_back({[=](Case& c) { c.options.scale = scale; }, scale > 0 ? "scale=default" : "scale>0"});
  }
  for (const Field& field : Fields()) {
    const double value = field.get(refused);
    if (!field.AppliesTo(refused) || value == field.get(accepted) || field.name == "form" || field.name == "mask")
      continue;
    const auto steer = [&field, value](Case& c) { Steer(c, field, value); };
    if (!field.words.empty() && field.name != "earlier_calls" && field.name != "recorded")
      differences.push_back({steer, field.name + "!=" + field.Text(value)});
    if (field.words.empty() && field.Is(Field::kOptIn) && field.name != "scale")
      differences.push_back({steer, field.DefaultClause(field.IsDefault(refused) ? "!=" : "=")});
  }
  for (const char* name : {"head_dim", "q_len", "kv_len", "q_heads", "batch", "page_size", "block_q", "block_k"}) {
    const Field& field = GetField(name);
    const auto size = static_cast<int64_t>(field.get(refused));
    if (!field.AppliesTo(refused) || size == 0 || field.get(refused) == field.get(accepted)) continue;
    differences.push_back({[&field, size](Case& c) { SetSize(c, field, size); }, "", &field});
  }
  return differences;
}

// The terms that say which values of a size the kernel takes, all else being as in `base`.
std::vector<std::string> SizeRule(const Case& base, const Field& field, int64_t refused,
                                  const Refusals::Experiment& refuses) {
  std::map<int64_t, bool> takes = {{static_cast<int64_t>(field.get(base)), true}, {refused, false}};
  const auto ask = [&](int64_t size) {
    if (takes.contains(size)) return takes[size];
    Case c = base;
    SetSize(c, field, size);
    Normalize(c);
    const std::optional<bool> answer = refuses(c);
    if (answer) takes[size] = !*answer;
    return answer == false;
  };
  for (const int64_t size : {1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 65, 80, 96, 128, 192, 256, 384, 512}) ask(size);

  std::vector<int64_t> taken;
  for (const auto& [size, yes] : takes) {
    if (yes) taken.push_back(size);
  }
  const int64_t step = std::accumulate(taken.begin(), taken.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
  const auto refused_multiple = [&](int64_t low, int64_t high) {
    return std::ranges::find_if(
        takes, [&](const auto& e) { return !e.second && e.first % step == 0 && e.first > low && e.first < high; });
  };
  if (refused_multiple(taken.front(), taken.back()) != takes.end()) {  // A list, such as of head sizes.
    for (int64_t size = 2 * taken.back(); size <= 8192 && ask(size); size *= 2) taken.push_back(size);
    return {fmt::format("{}={}", field.name, fmt::join(taken, ","))};
  }

  std::vector<std::string> terms;
  const auto bound = [&](int64_t inside, int64_t outside) {
    for (int64_t middle;
         (middle = std::midpoint(inside / step, outside / step) * step) != inside && middle != outside;) {
      (ask(middle) ? inside : outside) = middle;
    }
    return inside;
  };
  if (const auto above = refused_multiple(taken.back(), INT64_MAX); above != takes.end()) {
    if (taken.size() == 1) return {fmt::format("{}={}", field.name, taken.front())};
    terms.push_back(fmt::format("{}<={}", field.name, bound(taken.back(), above->first)));
  }
  if (const auto below = refused_multiple(0, taken.front()); below != takes.end()) {
    terms.push_back(fmt::format("{}>={}", field.name, bound(taken.front(), below->first)));
  }
  if (step > 1) terms.push_back(fmt::format("{}%{}=0", field.name, step));
  return terms;
}

}  // namespace

Refusals::Refusals(Experiment refuses, std::optional<Case> accepted)
    : refuses_([refuses = std::move(refuses)](const Case& c) {
        return Work(c) > kMaxExperimentWork ? std::nullopt : refuses(c);
      }),
      accepted_(std::move(accepted)) {}

void Refusals::Accepted(const Case& c) {
  static const Domain kOrdinary = Domain::Parse("empty=no invalid=none earlier_calls=no");
  // A library may answer an empty call before it checks anything else.
  if (!kOrdinary.Contains(c)) return;
  if (!accepted_ || Work(c) < Work(*accepted_)) accepted_ = c;
  while (const Clause* broken = learned_.Broken(c)) {
    disproved_.insert(broken->text);
    AddClauses({});
  }
}

void Refusals::AddClauses(const std::vector<std::string>& clauses) {
  std::vector<std::string> all;
  for (const Clause& clause : learned_.clauses()) all.push_back(clause.text);
  for (const std::string& clause : clauses) {
    if (std::ranges::count(all, clause) == 0) all.push_back(clause);
  }
  // As a person would write the two.
  if (std::ranges::count(all, "q_len<=kv_len") > 0 && std::erase(all, "q_len>=kv_len") > 0)
    std::ranges::replace(all, std::string("q_len<=kv_len"), std::string("q_len=kv_len"));
  std::erase_if(all, [&](const std::string& clause) { return disproved_.contains(clause); });
  learned_ = Domain::Parse(Join(all, " "));
}

Refusal* Refusals::Refused(const Case& c, const std::string& message, bool learn) {
  const std::string signature = Signature(message);
  const bool full = groups_.size() >= kMaxGroups && !groups_.contains(signature);
  const auto [group, is_new] =
      groups_.try_emplace(full ? "" : signature, Refusal{full ? "other messages" : message, 0, c});
  ++group->second.count;
  if (learn && accepted_ && learned_.Contains(c) && ++unexplained_ > next_lesson_) {
    Learn(c);
    // What cannot be learned, such as a refusal that depends on the values, must not be tried each time.
    if (learned_.Contains(c)) next_lesson_ = unexplained_ + (int64_t{1} << std::min<int64_t>(++failed_lessons_, 16));
  }
  return is_new && !full ? &group->second : nullptr;
}

void Refusals::Learn(const Case& refused) {
  const auto with = [](Case c, std::initializer_list<const Difference*> differences) {
    for (const Difference* difference : differences) difference->apply(c);
    Normalize(c);
    return c;
  };
  const auto rule = [&](const Case& base, const Difference& difference) {
    if (difference.size == nullptr) return std::vector{difference.opposite};
    return SizeRule(base, *difference.size, static_cast<int64_t>(difference.size->get(refused)), refuses_);
  };

  // Equal lengths make a base on which a rule about their order cannot be taken for one about their size.
  Case base = *accepted_;
  for (const int64_t length : {std::min(base.q_len, base.kv_len), std::max(base.q_len, base.kv_len)}) {
    Case square = base;
    square.q_len = square.kv_len = length;
    Normalize(square);
    if (base.q_len != base.kv_len && refuses_(square) == false) base = square;
  }

  // Or an option that is refused only beside one of the base's would seem to be refused alone.
  for (const Field& field : Fields()) {
    if (!field.Is(Field::kOptIn) || field.IsDefault(base)) continue;
    Case plainer = base;
    field.set(plainer, field.Default(plainer));
    Normalize(plainer);
    if (refuses_(plainer) == false) base = plainer;
  }

  std::vector<Difference> differences = Differences(base, refused);
  for (const Difference& difference : differences) {
    const Case changed = with(base, {&difference});
    if (changed == base || !learned_.Contains(changed) || refuses_(changed) != true) continue;
    AddClauses(rule(base, difference));
    if (!learned_.Contains(refused)) return;
  }

  // No difference is refused alone, so look for two that are refused together.
  for (auto second = differences.begin(); second != differences.end(); ++second) {
    for (auto first = differences.begin(); first != second && first->size == nullptr; ++first) {
      const Case one = with(base, {&*first}), both = with(base, {&*first, &*second});
      if (both == one || !learned_.Contains(both) || refuses_(both) != true || refuses_(one) != false) continue;
      if (const Case other = with(base, {&*second}); other != base && refuses_(other) == true) continue;
      std::vector<std::string> clauses = rule(one, *second);
      for (std::string& clause : clauses) clause = first->opposite + "|" + clause;
      AddClauses(clauses);
      if (!learned_.Contains(refused)) return;
    }
  }
}

std::vector<Refusal> Refusals::Groups() const {
  std::vector<Refusal> groups;
  for (const auto& [signature, group] : groups_) groups.push_back(group);
  return groups;
}

}  // namespace attnfuzz
