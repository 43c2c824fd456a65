#include "fuzz/known.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "cases/errors.h"
#include "cases/limits.h"
#include "cases/words.h"
#include "db/lookup.h"

namespace attnfuzz {

KnownFindings KnownFindings::Read(const std::string& path) {
  constexpr std::string_view kSeparators = " \t:,;#";
  KnownFindings known;
  CheckFileBytes(path, limits::kKnownBytes);
  std::string contents = ReadTextFile(path);
  if (contents.find('\n') == std::string::npos) std::ranges::replace(contents, '\r', '\n');
  std::istringstream lines(contents);
  int number = 0;
  for (std::string line; ++number, std::getline(lines, line);) {
    const std::string_view text = Trim(line);
    if (text.empty() || text.starts_with('#')) continue;
    const size_t end = std::min(text.find_first_of(kSeparators), text.size());
    const std::string_view id = text.substr(0, end);
    if (!LooksLikeId(id) || id.size() < 6) {
      throw InputError(
          fmt::format("{}, line {}: expected a finding's id and a reason, as in '3f9a1c07 upstream bug', not '{}'",
                      path, number, Excerpt(id)));
    }
    const std::string_view reason = text.substr(std::min(text.find_first_not_of(kSeparators, end), text.size()));
    known.reasons_[Lower(id)] = reason.empty() ? "no reason given" : reason;
  }
  return known;
}

std::optional<std::string> KnownFindings::Reason(const std::string& id) const {
  const auto found = std::ranges::find_if(reasons_, [&](const auto& entry) { return id.starts_with(entry.first); });
  return found == reasons_.end() ? std::nullopt : std::optional(found->second);
}

bool FailsRun(const Finding& finding, const Settings& settings) {
  return !finding.known && (!finding.corner || settings.strict);
}

}  // namespace attnfuzz
