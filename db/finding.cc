#include "db/finding.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "cases/recipe/case_text.h"

namespace attnfuzz {

namespace {

// Release 1.0 kept no relative error, but its worst element gives one.
double ErrorInDetail(const std::string& detail) {
  double got = 0, want = 0;
  if (std::sscanf(detail.c_str(), "rms %lf", &got) == 1) return got;
  const bool read = std::sscanf(detail.c_str(), "%*s = %lf, exact %lf", &got, &want) == 2;
  const double gap = std::fabs(got - want);
  const double error = detail.starts_with("lse") ? -std::expm1(-gap) : gap / std::max(std::fabs(got), std::fabs(want));
  return read && std::isfinite(error) ? error : RelativeError::kWhole;
}

json StoredJson(const Finding& finding) {
  std::vector<std::string> names;
  for (const auto& set : finding.fits) {
    for (const std::string& name : set) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  const std::optional<OutputId> output = OutputOf(finding.detail);
  return {{"id", finding.id},
          {"kernel", finding.kernel},
          {"kind", Name(finding.kind)},
          {"output", output ? json(kOutputs[*output].name) : json()},
          {"invariant", finding.invariant ? json(kInvariants[*finding.invariant].name) : json()},
          {"corner", finding.corner},
          {"ratio", finding.ratio},
          {"case", CaseJson(finding.c)},
          {"case_id", IdText(CaseId(finding.c))},
          {"detail", finding.detail},
          {"features", finding.features},
          {"needs", finding.needs},
          {"region", finding.region},
          {"leave_out", finding.leave_out},
          {"fits", names},
          {"fit_sets", finding.fits},
          {"others", finding.others},
          {"reruns", finding.reruns},
          {"recurred", finding.recurred},
          {"minimal", finding.minimal}};
}

}  // namespace

int64_t TriesFor(const Finding& finding) {
  constexpr int64_t kSteadyTries = 3;
  if (finding.reruns == 0) return kSteadyTries;
  return std::max(kFlakyTries, 10 * finding.reruns / std::max<int64_t>(finding.recurred, 1));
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
  body["code"] = finding.code;
  body["reach"] = finding.reach;
  body["error"] = finding.error;
  body["slight"] = finding.slight;
  body["spoils"] = finding.spoils.to_ulong();
  for (const Case& twin : finding.twins) body["twins"].push_back(CaseJson(twin));
  return DumpJson(body);
}

Finding ParseFindingBody(const std::string& body) {
  const json object = json::parse(body);
  const json &ratio = object.at("ratio"), invariant = object.value("invariant", json());
  std::vector<Case> twins;
  for (const json& twin : object.value("twins", json::array())) twins.push_back(ParseCase(twin.dump()));
  return {.id = object.at("id"),
          .kernel = object.at("kernel"),
          .kind = ParseVerdict(object.at("kind").get<std::string>()).value(),
          .invariant = invariant.is_null() ? std::nullopt : std::optional(ParseInvariant(invariant.get<std::string>())),
          .corner = object.at("corner"),
          .ratio = ratio.is_null() ? kInfinity : ratio.get<double>(),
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
          .settings = object.at("settings"),
          .code = object.value("code", ""),
          .reach = object.value("reach", object.at("region").get<std::string>()),
          .error = object.contains("error") ? object["error"].get<double>() : ErrorInDetail(object.at("detail")),
          .leave_out = object.value("leave_out", ""),
          .twins = std::move(twins),
          .spoils = object.value("spoils", 0U),
          .slight = object.value("slight", false)};
}

std::vector<Finding> LoadFindings(const Database& database) {
  std::vector<Finding> findings;
  Statement row = database.Query(R"(
      SELECT body, fixed_in IS NOT NULL AS fixed, (SELECT sum(count) FROM _sighting WHERE finding = f.id),
             (SELECT commit_id FROM _sighting s JOIN _run r ON r.number = s.run JOIN _entry e ON e.run = s.run
              WHERE finding = f.id AND e.kernel = f.kernel ORDER BY started DESC LIMIT 1)
      FROM _finding f ORDER BY fixed, json_extract(body, '$.corner'), kernel, rowid)");
  while (row.Next()) {
    Finding& finding = findings.emplace_back(ParseFindingBody(row.Text(0)));
    finding.fixed = row.Int(1) != 0;
    finding.count = row.Int(2);
    finding.last_commit = row.Text(3);
  }
  return findings;
}

}  // namespace attnfuzz
