// What a conventional test of quantized attention finds in the kernels named on the command line: normal inputs in
// every encoding and in four forms, judged by a tolerance. Prints JSON.
#include <fmt/format.h>

#include <cmath>
#include <deque>
#include <nlohmann/json.hpp>
#include <set>

#include "base/json_text.h"
#include "cases/recipe/case_text.h"
#include "harness/trial.h"

namespace attnfuzz {
namespace {

constexpr double kAbsolute = 0.08, kRelative = 0.2;

constexpr const char* kShapes[] = {
    R"("batch":2,"q_len":128,"kv_len":128,"causal":"bottom_right")",
    R"("form":"packed","q_lens":[1,64,17],"kv_lens":[200,64,90],"causal":"bottom_right")",
    R"("form":"paged","page_order":"shuffled","kv_lens":[1000,54,300])",
    R"("form":"cache","batch":2,"q_len":8,"kv_len":72,"causal":"bottom_right")",
};

std::set<std::string> Grid() {
  std::set<std::string> lines;
  for (const char* shape : kShapes) {
    Case c = ParseCase(fmt::format(R"({{"q_heads":8,"kv_heads":2,"head_dim":128,{}}})", shape));
    for (int n = 0; n < 2 * 2 * 3 * (kEncodedCount - 1); ++n) {
      c.dtype = n % 2 == 0 ? DType::kF16 : DType::kBF16;
      c.kv_dtype = static_cast<Encoded>(n / 12 + 1);
      c.q_dtype = n / 2 % 2 == 1 && c.kv_dtype == Encoded::kE4M3 ? Encoded::kE4M3 : Encoded::kNo;
      c.scales_per = static_cast<ScalesPer>(n / 4 % 3);
      Normalize(c);
      lines.insert(CaseLine(c));
    }
  }
  return lines;
}

bool IsClose(const Expected& expected, const Response& response) {
  const Tensor& out = response.outputs[kOut];
  for (size_t r = 0; out && r < expected.rows.size(); ++r) {
    const ExpectedRow& row = expected.rows[r];
    for (int64_t d = 0; d < expected[kOut].width; ++d) {
      const double want = expected[kOut].Exact(r)[d], got = out.Get(row.batch, row.head, row.query, d);
      if (!(std::abs(got - want) <= kAbsolute + kRelative * std::abs(want))) return false;
    }
  }
  return static_cast<bool>(out);
}

// A test compares with one of the two answers, and keeps only the cases that a correct kernel passes.
json RunGrid(const std::vector<std::string>& names) {
  Kernel correct(Settings::Parse("zoo.ok_plain", {}));
  std::deque<Kernel> kernels;
  for (const std::string& name : names) kernels.emplace_back(Settings::Parse(name, {}));
  json report;
  for (const char* answer : {"unquantized", "dequantized"}) {
    std::set<std::string> found;
    int cases = 0;
    for (const std::string& line : Grid()) {
      const Case c = ParseCase(line);
      Case reference = c;
      if (answer == std::string_view("unquantized")) reference.kv_dtype = reference.q_dtype = Encoded::kNo;
      const Call call = Expand(c);
      const Expected expected = Expect(Expand(reference).attention, 0);
      if (!IsClose(expected, correct.Invoke(call, Work(c), {}))) continue;
      ++cases;
      for (Kernel& kernel : kernels)
        if (!IsClose(expected, kernel.Invoke(call, Work(c), {}))) found.insert(kernel.name());
    }
    report[answer] = {{"cases", cases}, {"of", Grid().size()}, {"found", found}};
  }
  return report;
}

}  // namespace
}  // namespace attnfuzz

int main(int argc, char** argv) { fmt::print("{}\n", attnfuzz::RunGrid({argv + 1, argv + argc}).dump()); }
