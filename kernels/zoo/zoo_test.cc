#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "cases/recipe/case_text.h"
#include "cases/recipe/domain.h"
#include "kernels/common/direct_run.h"
#include "kernels/plugin.h"

namespace attnfuzz::kernel {
namespace {

using nlohmann::json;

const json& Table() {
  static const json kTable = json::parse(std::ifstream(ATTNFUZZ_SOURCE_DIR "/kernels/zoo/zoo.json"));
  return kTable;
}

const json& Entry(const json& name) {
  return *std::find_if(Table().begin(), Table().end(), [&](const json& entry) { return entry["name"] == name; });
}

attnfuzz_kernel KernelOf(const json& entry) { return LoadKernel(ZOO_PLUGIN, entry["name"]); }
Case WitnessOf(const json& entry) { return ParseCase(entry["witness"].dump()); }

TEST(Zoo, TableAndPluginListTheSameKernels) {
  const std::vector<attnfuzz_kernel> kernels = LoadPlugin(ZOO_PLUGIN);
  ASSERT_EQ(kernels.size(), Table().size());
  for (size_t n = 0; n < kernels.size(); ++n) {
    const json& entry = Table()[n];
    EXPECT_EQ(entry["name"], kernels[n].name);
    EXPECT_EQ(entry.value("allow", ""), kernels[n].allow != nullptr ? kernels[n].allow : "") << entry["name"];
    EXPECT_EQ(entry["kind"] == "control", std::string_view(kernels[n].name).starts_with("ok_")) << entry["name"];
    EXPECT_TRUE(Domain::ParseDeclared(DomainOf(kernels[n])).Contains(WitnessOf(entry))) << entry["name"];
  }
}

TEST(Zoo, CoversEveryVerdictFormAndAllowance) {
  std::set<std::string> verdicts, faulty_allowances, control_allowances;
  std::set<Form> forms;
  int faulty = 0, narrow = 0;
  for (const json& entry : Table()) {
    const bool control = entry["kind"] == "control";
    if (entry.contains("allow") && !WitnessOf(entry).backward)
      (control ? control_allowances : faulty_allowances).insert(entry.value("allow", ""));
    if (control || entry.contains("invariant")) continue;
    ++faulty;
    narrow += entry.value("narrow", false) ? 1 : 0;
    verdicts.insert(entry.value("verdict", ""));
    forms.insert(WitnessOf(entry).storage.form);
  }
  EXPECT_EQ(verdicts, (std::set<std::string>{"accepted-invalid", "crash", "empty-row", "error", "hang", "memory",
                                             "nan-hidden", "nonfinite", "over-budget"}));
  EXPECT_EQ(forms.size(), 7U);
  EXPECT_EQ(faulty_allowances.size(), AllowanceNames(kEveryAllowance).size());
  EXPECT_EQ(control_allowances, faulty_allowances);
  EXPECT_GE(3 * narrow, faulty);
}

// tests/test_zoo_witnesses.py runs the crash and the hang, which need a worker.
TEST(Zoo, EachWitnessGetsItsVerdictAndPassesWithoutTheFault) {
  for (const json& entry : Table()) {
    SCOPED_TRACE(entry["name"]);
    const Case witness = WitnessOf(entry);
    EXPECT_LE(Try(KernelOf(Entry(witness.backward ? "ok_delta_from_output" : "ok_plain")), witness).verdict,
              Verdict::kUndecided);
    if (entry["verdict"] == "crash" || entry["verdict"] == "hang") continue;
    DirectRun run = Try(KernelOf(entry), witness);
    for (int n = 0; entry.value("flaky", false) && !IsFailure(run.verdict) && n < 64; ++n) {
      run = Try(KernelOf(entry), witness);
    }
    EXPECT_EQ(Name(run.verdict), entry.value("verdict", "")) << run.detail;
    if (entry["kind"] == "gradient") EXPECT_EQ(run.detail[0], 'd') << run.detail;
  }
}

TEST(Zoo, ThreeFaultsShowsEachOfItsParts) {
  const json& entry = Entry("three_faults");
  for (const json& part : entry["parts"]) {
    EXPECT_EQ(Name(Try(KernelOf(entry), WitnessOf(Entry(part))).verdict), Entry(part).value("verdict", "")) << part;
  }
}

TEST(Zoo, FaultsHideFromABlandCase) {
  Case bland = ParseCase(R"({"dtype":"f16","batch":2,"q_heads":2,"q_len":64,"kv_len":64,"head_dim":32})");
  for (const json& entry : Table()) {
    if (entry["kind"] == "convention") continue;
    bland.backward = KernelOf(entry).backward != nullptr;
    EXPECT_EQ(Name(Try(KernelOf(entry), bland).verdict), "pass") << entry["name"];
  }
}

TEST(Zoo, FaultsOfLongRowsStartPast1024Keys) {
  for (const json& entry : Table()) {
    if (entry["kind"] != "long-row") continue;
    Case shorter = WitnessOf(entry);
    shorter.kv_len = 1024;
    EXPECT_EQ(Name(Try(KernelOf(entry), shorter).verdict), "pass") << entry["name"];
  }
}

// A dS below the least subnormal of f16 is rounded up both before and after it is scaled.
TEST(Zoo, ADsThatUnderflowsMayRoundUpAtEachStep) {
  const Case c =
      ParseCase(R"({"dtype":"f16","batch":2,"kv_len":3,"head_dim":3,"backward":"yes","dout_gain":-20,"seed":2})");
  EXPECT_LE(Try(KernelOf(Entry("ok_backward_low_scores")), c).verdict, Verdict::kUndecided);
}

TEST(Zoo, ControlsPassSeededCasesAndNeedTheirAllowances) {
  uint64_t seed = 0;
  for (const json& entry : Table()) {
    if (entry["verdict"] != "pass") continue;
    const attnfuzz_kernel kernel = KernelOf(entry);
    attnfuzz_kernel undeclared = kernel;
    undeclared.allow = nullptr;
    bool needs_allowance = false;
    for (int n = 0; n < (entry["kind"] == "control" ? 400 : 100); ++n) {
      const Case c = kernel.backward != nullptr ? DrawTrainingCase(++seed, 3e6) : DrawCase(++seed, 2e6, n % 2 == 0);
      const DirectRun run = Try(kernel, c);
      ASSERT_LE(run.verdict, Verdict::kUndecided)
          << kernel.name << ": " << Name(run.verdict) << " " << run.ratio << " " << run.detail << "\n"
          << CaseLine(c);
      if (kernel.allow != nullptr && !needs_allowance) needs_allowance = IsFailure(Try(undeclared, c).verdict);
    }
    // Rounded splits fit in the default budget unless every rounding of a row errs the same way.
    if (entry["name"] == "ok_split") continue;
    EXPECT_EQ(needs_allowance, kernel.allow != nullptr) << kernel.name;
  }
}

}  // namespace
}  // namespace attnfuzz::kernel
