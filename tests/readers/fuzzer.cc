// The libFuzzer target of the reader that $ATTNFUZZ_READER names. An InputError is the only way in which it may fail.
#include <fmt/format.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

#include "cases/recipe/case_text.h"
#include "cases/recipe/domain.h"
#include "cases/values/expand.h"
#include "cli/flags/config.h"
#include "history/drift/baseline.h"
#include "recordings/numpy.h"
#include "recordings/reader.h"
#include "recordings/recording.h"
#include "recordings/safetensors.h"
#include "triage/known.h"

namespace attnfuzz {
namespace {

namespace fs = std::filesystem;

constexpr double kMaxWork = 1e6;

void Require(bool holds) {
  if (!holds) std::abort();
}

// For the readers that take a path.
const fs::path& Scratch() {
  static fs::path folder;
  if (!folder.empty()) return folder;
  std::string pattern = fs::temp_directory_path() / "attnfuzz-readers-XXXXXX";
  Require(mkdtemp(pattern.data()) != nullptr);
  folder = pattern;
  std::atexit([] { fs::remove_all(folder); });
  return folder;
}

std::string Write(std::string_view name, std::string_view bytes) {
  const fs::path path = Scratch() / name;
  fs::remove(path);  // Some file systems flush a file that is truncated and written again.
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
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
  HashElements(recording.outputs[kOut], HashElements(recording.outputs[kLse]));
}

void CaseText(std::string_view bytes) {
  for (const Case& c : ParseCases(bytes, "input")) {
    try {
      Require(ParseCase(CaseLine(c)) == c);
      if (Work(c) < kMaxWork) ToArrays(c, ExpandSteps(c).back());
    } catch (const InputError&) {
      std::abort();
    }
  }
}

void Only(std::string_view bytes) {
  const Domain parsed = Domain::Parse(bytes);
  Random random(bytes.size());
  Case c;
  if (parsed.Project(c, random)) Require(parsed.Contains(c));
  Domain::ParseDeclared(bytes);
}

void Safetensors(std::string_view bytes) { Use(ToRecording(ParseSafetensors(bytes))); }
void Npz(std::string_view bytes) { Use(ToRecording(ParseNpz(bytes))); }

void Npy(std::string_view bytes) {
  Arrays arrays;
  for (const char* name : {"q", "k", "v", "out", "metadata"}) ParseNpy(bytes, name, arrays);
  Use(ToRecording(arrays));
}

// The input holds the folder's files, with a line of two hyphens between them.
void Cann(std::string_view bytes) {
  constexpr std::string_view kSeparator = "\n--\n";
  for (const char* name : {"args.txt", "q_seqlen.bin", "kv_seqlen.bin", "block_table.bin", "q.bin", "k.bin", "v.bin",
                           "out.bin", "lse.bin"}) {
    const size_t end = std::min(bytes.find(kSeparator), bytes.size());
    Write(name, bytes.substr(0, end));
    bytes.remove_prefix(std::min(end + kSeparator.size(), bytes.size()));
  }
  Use(ReadRecording(Scratch(), {.output = "out.bin", .lse = "lse.bin"}));
}

void Duration(std::string_view bytes) {
  const double seconds = ParseDuration(std::string(bytes), "--time");
  Require(seconds > 0 && std::isfinite(seconds));
}

void Size(std::string_view bytes) { Require(ParseSize(std::string(bytes), "--max-db") > 0); }
void Known(std::string_view bytes) { KnownFindings::Read(Write("known.txt", bytes)).Reason("3f9a1c07"); }
void Baseline(std::string_view bytes) { ReadBaseline(Write("baseline.txt", bytes)); }

// This reaches the text of every setting, such as --param and --allow.
void Toml(std::string_view bytes) {
  Write("attnfuzz.toml", bytes);
  const Config config = Config::Find(Scratch());
  for (const std::string& kernel : config.Kernels()) Settings::Parse(kernel, config.For(kernel)).Stored();
}

using Reader = void (*)(std::string_view);

Reader ChosenReader() {
  const std::map<std::string, Reader> readers = {
      {"baseline", Baseline}, {"cann", Cann},         {"case_text", CaseText},
      {"domain", Only},       {"duration", Duration}, {"known", Known},
      {"npy", Npy},           {"npz", Npz},           {"safetensors", Safetensors},
      {"size", Size},         {"toml", Toml}};
  const char* name = std::getenv("ATTNFUZZ_READER");
  if (name != nullptr && readers.contains(name)) return readers.at(name);
  fmt::print(stderr, "Set ATTNFUZZ_READER to the name of a folder in tests/readers/seeds.\n");
  std::_Exit(2);
}

}  // namespace
}  // namespace attnfuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const attnfuzz::Reader kRead = attnfuzz::ChosenReader();
  try {
    kRead({reinterpret_cast<const char*>(data), size});
  } catch (const attnfuzz::InputError&) {
    return 0;  // A refusal is the right answer to most inputs.
  }
  return 0;
}
