#include "db/case_row.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "base/words.h"
#include "cases/recipe/case_text.h"
#include "cases/recipe/fields.h"
#include "cases/tensor.h"

namespace attnfuzz {
namespace {

// Whether many cases share it. Lists, reals and large numbers would each get a row of _term for one use.
bool IsTerm(std::string_view member) {
  const std::string_view value = member.substr(member.find(':') + 1);
  return value.starts_with('"') || (value.size() <= 3 && !value.starts_with('['));
}

// An earlier call is as long as its case, so it is made of terms too. The view joins the terms and then the rest with
// commas, so its object can open in a term and close in the rest. False if it has too few members for that.
bool AddEarlierCall(const Case& earlier, std::string& terms, std::string& rest) {
  const std::vector<std::string> members = CaseMembers(earlier);
  const auto shared = members.empty() ? std::span(members) : std::span(members).first(members.size() - 1);
  if (std::ranges::none_of(shared, IsTerm)) return false;
  terms += "\"before\":[{";
  std::string own;
  for (const std::string& member : shared) (IsTerm(member) ? terms : own) += member + (IsTerm(member) ? '\n' : ',');
  rest = own + members.back() + "}]" + (rest.empty() ? "" : ",") + rest;
  return true;
}

}  // namespace

CaseRow CaseRow::Of(const Case& c) {
  CaseRow row{
      {0, static_cast<int64_t>(c.dtype), c.batch, c.q_heads, c.kv_heads, c.q_len, c.kv_len, c.head_dim,
       static_cast<int64_t>(c.options.causal), c.seed,
       c.options.scale ? *ParseNumber(fmt::to_string(*c.options.scale)) : std::nan("")}};  // 0.1, not 0.10000000149.
  std::string line = "{", rest, before;
  const auto add_to_rest = [&](const std::string& member) { rest.append(rest.empty() ? "" : ",").append(member); };
  for (const std::string& member : CaseMembers(c)) {
    line.append(line.size() > 1 ? "," : "").append(member);
    const std::string_view name = std::string_view(member).substr(1, member.find('"', 1) - 1);
    if (const Field* field = FindField(name); field != nullptr && field->Is(Field::kPlain)) continue;
    if (name == "before") {
      before = member;
    } else if (IsTerm(member)) {
      row.members.append(member).push_back('\n');
    } else {
      add_to_rest(member);
    }
  }
  if (!before.empty() && (c.before.size() > 1 || !AddEarlierCall(c.before[0], row.members, rest))) add_to_rest(before);
  row.members += rest;
  line.push_back('}');
  row.plain.id = HashBytes(line.data(), line.size());
  return row;
}

}  // namespace attnfuzz
