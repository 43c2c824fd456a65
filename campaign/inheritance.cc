#include "campaign/inheritance.h"

#include <fmt/format.h>

#include <algorithm>

#include "db/combinations.h"
#include "db/corpus.h"
#include "db/recordings.h"
#include "harness/identity.h"

namespace attnfuzz {

KernelPast LoadPast(const Database& database, const Settings& settings) {
  std::vector<std::string> names;
  std::vector<KernelPlace> places;
  const auto add = [&](const std::string& name, const std::string& stored) {
    names.push_back(name);
    places.emplace_back(name, stored);
  };
  for (Statement row = database.Query("SELECT kernel, settings FROM _entry GROUP BY 1, 2 ORDER BY min(id)");
       row.Next();)
    add(row.Text(0), row.Text(1));
  const size_t present = places.size();
  add(settings.kernel, settings.Stored());
  const std::vector<Finding> findings = LoadFindings(database);
  for (const Finding& finding : findings) add(finding.kernel, finding.settings);

  const std::vector<size_t> groups = KernelPlace::Group(places);
  KernelPast past;
  for (size_t n = 0; n < places.size(); ++n) {
    if (groups[n] != groups[present]) continue;
    const size_t first_user = std::ranges::find(names, names[n]) - names.begin();
    if (past.names.empty()) past.id_name = groups[first_user] == groups[n] ? names[n] : places[n].AbsoluteName();
    past.names.insert(names[n]);
    if (n > present) past.findings.push_back(findings[n - present - 1]);
  }
  return past;
}

Inheritance Inherit(const Database& database, const Settings& settings, bool searches, bool with_corpus) {
  KernelPast past = LoadPast(database, settings);
  Inheritance inherited{past.id_name};
  if (!searches) return inherited;
  for (Finding& finding : past.findings) {
    if (finding.fixed) continue;
    if (const auto problem = FetchRecordings(database, finding.c)) {
      inherited.notes.push_back(fmt::format("finding {} was not retried: {}", finding.id, *problem));
    } else {
      inherited.open.push_back(std::move(finding));
    }
  }
  // Those that fit a reading come first, since the others were found under it.
  std::ranges::partition(inherited.open, [](const Finding& finding) { return !finding.fits.empty(); });
  for (const std::string& name : with_corpus ? past.names : std::set<std::string>())
    std::ranges::move(LoadCorpus(database, name), std::back_inserter(inherited.corpus));
  for (const std::string& name : past.names) inherited.combinations.merge(LoadCombinations(database, name));
  return inherited;
}

}  // namespace attnfuzz
