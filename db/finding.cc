#include "db/finding.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "cases/case_text.h"

namespace attnfuzz {

using nlohmann::json;

namespace {

json StoredJson(const Finding& finding) {
  std::vector<std::string> names;
  for (const auto& set : finding.fits) {
    for (const std::string& name : set) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  return {{"id", finding.id},
          {"kernel", finding.kernel},
          {"kind", Name(finding.kind)},
          {"corner", finding.corner},
          {"ratio", finding.ratio},
          {"case", CaseJson(finding.c)},
          {"case_id", IdText(CaseId(finding.c))},
          {"detail", finding.detail},
          {"features", finding.features},
          {"needs", finding.needs},
          {"region", finding.region},
          {"fits", names},
          {"fit_sets", finding.fits},
          {"others", finding.others},
          {"reruns", finding.reruns},
          {"recurred", finding.recurred},
          {"minimal", finding.minimal}};
}

}  // namespace

std::string DumpJson(const json& value, int indent) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace);
}

json FindingJson(const Finding& finding) {
  json object = StoredJson(finding);
  object["count"] = finding.count;
  object["status"] = finding.fixed ? "fixed" : "open";
  object["known"] = finding.known ? json(*finding.known) : json();
  return object;
}

std::string FindingBody(const Finding& finding) {
  json body = StoredJson(finding);
  body["error_map"] = finding.error_map;
  body["settings"] = finding.settings;
  return DumpJson(body);
}

Finding ParseFindingBody(const std::string& body) {
  const json object = json::parse(body);
  const json& ratio = object.at("ratio");
  return {.id = object.at("id"),
          .kernel = object.at("kernel"),
          .kind = ParseVerdict(object.at("kind").get<std::string>()).value(),
          .corner = object.at("corner"),
          .ratio = ratio.is_null() ? std::numeric_limits<double>::infinity() : ratio.get<double>(),
          .c = ParseCase(object.at("case").dump()),
          .detail = object.at("detail"),
          .features = object.at("features"),
          .needs = object.at("needs"),
          .region = object.at("region"),
          .fits = object.at("fit_sets"),
          .others = object.at("others"),
          .reruns = object.at("reruns"),
          .recurred = object.at("recurred"),
          .minimal = object.at("minimal"),
          .error_map = object.at("error_map"),
          .settings = object.at("settings")};
}

std::vector<Finding> LoadFindings(const Database& database, const std::string& kernel) {
  std::vector<Finding> findings;
  Statement row = database.Query(R"(
      SELECT body, fixed_in IS NOT NULL AS fixed, (SELECT sum(count) FROM _sighting WHERE finding = id) FROM _finding
      WHERE ?1 IN ('', kernel) ORDER BY fixed, json_extract(body, '$.corner'), kernel, rowid)",
                                 kernel);
  while (row.Next()) {
    Finding& finding = findings.emplace_back(ParseFindingBody(row.Text(0)));
    finding.fixed = row.Int(1) != 0;
    finding.count = row.Int(2);
  }
  return findings;
}

}  // namespace attnfuzz
