// The CUDA kernels under the emulator, whose device memory is host memory.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <set>
#include <span>
#include <stdexcept>

#include "cases/recipe/case_text.h"
#include "cases/recipe/domain.h"
#include "kernels/common/direct_run.h"

namespace attnfuzz::kernel {
namespace {

const attnfuzz_kernel& Named(const std::string& family, std::string_view name) {
  void* library = dlopen((EMULATED_KERNELS "/" + family + ".so").c_str(), RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  const auto* plugin = reinterpret_cast<decltype(&attnfuzz_get_plugin)>(dlsym(library, "attnfuzz_get_plugin"))();
  const std::span kernels(plugin->kernels, plugin->kernel_count);
  return *std::ranges::find_if(kernels, [&](const attnfuzz_kernel& kernel) { return kernel.name == name; });
}

// Each case runs the warps in another order.
void ExpectSeededCasesPass(const attnfuzz_kernel& kernel, uint64_t first_seed, int count) {
  std::set<Form> forms;
  int decided = 0;
  for (int n = 0; n < count; ++n) {
    Case c = DrawCase(first_seed + n, 1e6);
    if (c.dtype == DType::kF32) c.dtype = n % 2 == 0 ? DType::kF16 : DType::kBF16;
    c.params["num_splits"] = std::to_string(n % 5);
    Normalize(c);
    setenv("CUDA_EMULATOR_SEED", std::to_string(n).c_str(), 1);
    const DirectRun run = Try(kernel, c);
    ASSERT_LE(run.verdict, Verdict::kUndecided)
        << kernel.name << ": " << Name(run.verdict) << " " << run.ratio << " " << run.detail << "\n"
        << CaseLine(c);
    if (run.verdict == Verdict::kPass) {
      ++decided;
      forms.insert(c.storage.form);
    }
  }
  EXPECT_EQ(forms.size(), 7U);
  EXPECT_GT(decided, count / 2);
}

TEST(CudaKernels, FlashPassesSeededCases) { ExpectSeededCasesPass(Named("cuda", "flash"), 0, 500); }

TEST(CudaKernels, SplitPassesSeededCases) { ExpectSeededCasesPass(Named("cuda", "split"), 1000, 300); }

TEST(CudaKernels, PassHardCases) {
  const struct {
    const char *why, *fields;
  } rows[] = {
      {"whole tiles", R"("q_len":130,"kv_len":200,"head_dim":128,"causal":"bottom_right","scores":"needle_random")"},
      {"whole tiles of a padded head", R"("q_len":17,"kv_len":129,"head_dim":40,"v_dim":24,"layout":"BSHD")"},
      {"the widest head", R"("q_len":20,"kv_len":70,"head_dim":256,"scores":"needle_edges","values":"one_hot")"},
      {"many keys", R"("kv_len":20000,"head_dim":8,"scores":"needle_last","values":"one_hot")"},
      {"a group wider than a tile", R"("q_heads":70,"kv_heads":1,"q_len":3,"kv_len":9,"causal":"top_left")"},
      {"far pages", R"("form":"paged","page_order":"far","kv_len":70,"head_dim":8,"fill":"nan")"},
      {"a scale of zero", R"("q_len":70,"kv_len":130,"head_dim":8,"causal":"top_left","scale":0)"},
      {"a negative scale", R"("kv_len":130,"head_dim":8,"scale":-3,"scores":"needle_last","score_gain":3)"},
      {"large scores", R"("kv_len":130,"head_dim":8,"scores":"needle_first","score_gain":8)"},
      {"rows without keys", R"("q_len":90,"kv_len":5,"head_dim":8,"causal":"bottom_right")"},
      {"the lowest finite mask", R"("q_len":9,"kv_len":99,"mask":"additive","mask_pattern":"hide_first",
                                    "mask_size":70,"mask_hidden":"lowest","mask_dtype":"f32")"},
      {"unequal k and v", R"("kv_len":4,"invalid":"kv_mismatch")"},
      {"heads that do not divide", R"("q_heads":3,"kv_heads":2,"invalid":"heads")"},
      {"an append past the end", R"("form":"cache","kv_len":5,"capacity":4,"invalid":"past_capacity")"},
  };
  for (const auto& row : rows) {
    for (const std::string dtype : {"f16", "bf16"}) {
      const Case c = ParseCase(R"({"dtype":")" + dtype + "\"," + row.fields + "}");
      for (const char* name : {"flash", "split"}) {
        EXPECT_EQ(Name(Try(Named("cuda", name), c).verdict), "pass") << name << " in " << dtype << ": " << row.why;
      }
    }
  }
}

// No f32 kernel can tell such scores apart, but its output must be finite.
TEST(CudaKernels, StayFiniteOnHugeScores) {
  const Case c = ParseCase(R"({"dtype":"bf16","q_len":9,"kv_len":130,"head_dim":8,"scale":0.3,"score_gain":40})");
  for (const char* name : {"flash", "split"}) EXPECT_LE(Try(Named("cuda", name), c).verdict, Verdict::kUndecided);
}

TEST(CudaKernels, RefuseWhatTheirDomainLeavesOut) {
  const attnfuzz_kernel& split = Named("cuda", "split");
  const Domain domain = Domain::ParseDeclared(split.domain);
  for (const char* line :
       {R"({"dtype":"f32"})", R"({"dtype":"f16","head_dim":257})", R"({"dtype":"f16","v_dim":257})"}) {
    EXPECT_FALSE(domain.Contains(ParseCase(line))) << line;
    EXPECT_EQ(Try(split, ParseCase(line)).verdict, Verdict::kRefused) << line;
  }
  EXPECT_EQ(Try(split, ParseCase(R"({"dtype":"f16","params":{"num_splits":129}})")).verdict, Verdict::kRefused);
}

TEST(CudaZoo, EachFaultFailsOnItsWitnessAndPassesBesideIt) {
  unsetenv("CUDA_EMULATOR_SEED");
  const struct {
    const char *name, *verdict, *witness, *neighbour;
  } rows[] = {
      {"missing_barrier", "over-budget", R"("kv_len":128,"head_dim":8)", R"("kv_len":64,"head_dim":8)"},
      {"store_past_row", "memory", R"("kv_len":2,"head_dim":3)", R"("kv_len":2,"head_dim":4)"},
      {"stale_shared_memory", "nonfinite", R"("kv_len":15)", R"("kv_len":16)"},
      {"grid_limit", "error", R"("batch":256,"q_heads":256)", R"("batch":16,"q_heads":16)"},
  };
  for (const auto& row : rows) {
    const auto verdict = [&](const char* name, const std::string& fields) {
      return Name(Try(Named("cuda_zoo", name), ParseCase(R"({"dtype":"f16",)" + fields + "}")).verdict);
    };
    EXPECT_EQ(verdict(row.name, row.witness), row.verdict) << row.name;
    EXPECT_EQ(verdict(row.name, row.neighbour), "pass") << row.name;
    if (row.name == std::string_view("grid_limit")) continue;  // So many blocks take seconds to emulate.
    EXPECT_EQ(verdict("ok_plain", row.witness), "pass") << row.name;
  }
}

}  // namespace
}  // namespace attnfuzz::kernel
