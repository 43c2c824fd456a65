#include "history/entries.h"

#include <map>

namespace attnfuzz {

namespace {

void NameKernels(std::vector<Entry>& entries) {
  std::vector<KernelPlace> places;
  for (const Entry& entry : entries) places.push_back(entry.Place());
  const std::vector<size_t> groups = KernelPlace::Group(places);
  std::map<size_t, size_t> latest;  // By group.
  for (size_t n = 0; n < entries.size(); ++n) latest[groups[n]] = n;
  std::map<std::string, int> users;
  for (const auto& [group, n] : latest) ++users[entries[n].name];
  for (size_t n = 0; n < entries.size(); ++n) {
    const size_t last = latest[groups[n]];
    entries[n].info.kernel = users[entries[last].name] > 1 ? places[last].AbsoluteName() : entries[last].name;
  }
}

}  // namespace

std::vector<Entry> LoadEntries(const Database& database) {
  std::vector<Entry> entries;
  Statement row = database.Query(R"(
      SELECT e.id, r.id, command, status, machine, started,
             kernel, commit_id, repo, subject, device, threads, allow, versions, settings,
             EXISTS (SELECT 1 FROM _pinned WHERE entry = e.id), EXISTS (SELECT 1 FROM _timing WHERE entry = e.id),
             json_extract(covered, '$.suite'), covered
      FROM _entry e JOIN _run r ON r.number = e.run ORDER BY started, e.id)");
  while (row.Next()) {
    const EntryInfo info{row.Text(6),  row.Text(7),  row.Text(8),
                         row.Text(9),  row.Text(10), static_cast<int>(row.Int(11)),
                         row.Text(12), row.Text(13), row.Text(14)};
    entries.push_back({row.Int(0), row.Text(1), row.Text(2), row.Text(3), row.Text(4), row.Real(5), info,
                       row.Int(15) != 0, row.Int(16) != 0, info.kernel, row.Text(17), row.Text(18)});
  }
  NameKernels(entries);
  return entries;
}

}  // namespace attnfuzz
