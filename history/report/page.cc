#include "history/report/page.h"

#include <fmt/format.h>

#include <boost/algorithm/string/replace.hpp>
#include <random>

#include "base/errors.h"
#include "base/paths.h"
#include "db/disk.h"
#include "recordings/disk.h"

namespace attnfuzz {
namespace {

constexpr std::string_view kStyle =
#include "history/report/page.css.inc"
    ;
constexpr std::string_view kCharts =
#include "history/report/charts.js.inc"
    ;
constexpr std::string_view kSections =
#include "history/report/page.js.inc"
    ;

// The policy allows no request, and only the style and the script that bear the nonce.
constexpr std::string_view kPage = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>attnfuzz report</title>
<style nonce="{nonce}">
{style}</style>
</head>
<body>
<noscript>This report is drawn by a script of its own, and needs JavaScript.</noscript>
<script id="data" type="application/json">{data}</script>
<script nonce="{nonce}">
{charts}
{sections}</script>
</body>
</html>
)";

std::string RandomHex() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

// Only a < can end a script element or open a comment in it, and JSON has one only inside a string.
std::string ForScriptElement(std::string_view json) {
  return boost::replace_all_copy(std::string(json), "<", "\\u003c");
}

}  // namespace

void CheckPagePath(const std::string& path, const std::string& database) {
  if (path.empty()) throw InputError("-o needs the name of a file, such as report.html");
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (!fs::status_known(status)) throw InputError("cannot use {}: {}", path, error.message());
  if (fs::exists(status) && !fs::is_regular_file(status))
    throw InputError("cannot write {}: it is not a plain file", path);
  CheckNotDatabase(path, database);
}

void WritePage(const std::string& path, std::string_view data) {
  // A link to a report stays one.
  ReplaceTextFile(Resolved(path), fmt::format(kPage, fmt::arg("nonce", RandomHex()), fmt::arg("style", kStyle),
                                              fmt::arg("charts", kCharts), fmt::arg("sections", kSections),
                                              fmt::arg("data", ForScriptElement(data))));
}

}  // namespace attnfuzz
