// The libFuzzer target of one reader, chosen by ATTNFUZZ_READER. An InputError is the only way in which it may fail.
#include <cstdlib>

#include "cases/case_text.h"
#include "cases/domain.h"
#include "cases/expand.h"
#include "cases/files/numpy.h"
#include "cases/files/recording.h"
#include "cases/files/safetensors.h"

namespace attnfuzz::readers {

constexpr double kMaxWork = 1e6;

void Require(bool holds) {
  if (!holds) std::abort();
}

// What a reader accepts must be safe to use.
void Use(const Recording& recording) {
  const Attention& a = recording.call.attention;
  if (static_cast<double>(a.batch()) > kMaxWork / 1000 || Work(CaseOf(recording)) > kMaxWork) return;
  std::vector<double> bias(a.k.shape[2]);
  for (int64_t b = 0; b < a.batch(); ++b) {
    for (int64_t n = 0; n < a.q_heads() * a.QLen(b); ++n)
      a.Bias(b, n % a.q_heads(), n / a.q_heads(), {0, a.KvLen(b)}, bias.data());
  }
  HashElements(recording.output.out, HashElements(recording.output.lse));
}

void case_text(std::string_view bytes) {
  for (const Case& c : ParseCases(bytes, "input")) {
    try {
      Require(ParseCase(CaseLine(c)) == c);
      if (Work(c) < kMaxWork) ToArrays(c, ExpandSteps(c).back());
    } catch (const InputError&) {
      std::abort();
    }
  }
}

void domain(std::string_view bytes) {
  const Domain parsed = Domain::Parse(bytes);
  Random random(bytes.size());
  Case c;
  if (parsed.Project(c, random)) Require(parsed.Contains(c));
  Domain::ParseDeclared(bytes);
}

void safetensors(std::string_view bytes) { Use(ToRecording(ParseSafetensors(bytes))); }
void npz(std::string_view bytes) { Use(ToRecording(ParseNpz(bytes))); }

void npy(std::string_view bytes) {
  Arrays arrays;
  for (const char* name : {"q", "k", "v", "out", "metadata"}) ParseNpy(bytes, name, arrays);
  Use(ToRecording(arrays));
}

}  // namespace attnfuzz::readers

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    attnfuzz::readers::ATTNFUZZ_READER({reinterpret_cast<const char*>(data), size});
  } catch (const attnfuzz::InputError&) {
    // A refusal is the right answer to most inputs.
  }
  return 0;
}
