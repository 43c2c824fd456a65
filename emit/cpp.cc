#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/paths.h"
#include "base/words.h"
#include "emit/script.h"
#include "emit/source_text.h"
#include "kernels/wire.h"
#include "recordings/disk.h"

namespace attnfuzz {
namespace {

constexpr std::string_view kTemplate =
#include "emit/cpp.inc"
    ;
constexpr std::string_view kHeader =
#include "emit/attnfuzz_plugin.inc"
    ;

std::string TypeName(DType dtype) {
  constexpr std::string_view kNames[] = {"F32", "F16", "BF16", "F64",  "BOOL", "I32", "I64",
                                         "U16", "I8",  "U8",   "E4M3", "E5M2", "E8M0"};
  return fmt::format("ATTNFUZZ_{}", kNames[static_cast<int>(dtype)]);
}

std::string Unpack(DType dtype, int64_t count) { return fmt::format("Unpack({}, {},", TypeName(dtype), count); }

// The header's enums and structs without its comments, one to a paragraph.
std::string Declarations() {
  std::string code(kHeader.substr(kHeader.find("enum attnfuzz_dtype")));
  for (size_t at = 0; (at = code.find("/*")) != std::string::npos;) code.erase(at, code.find("*/", at) + 2 - at);
  std::string text = fmt::format("#define ATTNFUZZ_MAX_RANK {}\n", ATTNFUZZ_MAX_RANK);
  std::vector<std::string> words;
  for (const std::string& line : Split(code, "\n")) {
    if (words.empty() && !line.starts_with("enum ") && !line.starts_with("typedef ")) break;
    words.push_back(line);
    if (line.find('}') != std::string::npos) text += Wrapped(std::exchange(words, {}), 0);
  }
  return text;
}

// Definitions of the hooks that the plugin leaves to its host. Their names are in its table of symbols.
std::string CoverageHooks(const std::string& plugin) {
  const MappedFile file(plugin);
  const std::string_view bytes = file.bytes();
  std::set<std::string> hooks;
  for (size_t at = 0; (at = bytes.find("__sanitizer_cov_", at)) != std::string_view::npos; ++at) {
    const size_t end = bytes.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_", at);
    hooks.insert(fmt::format("void {}() {{}}\n", bytes.substr(at, end - at)));
  }
  if (bytes.find("__sancov_lowest_stack") != std::string_view::npos) {
    hooks.insert("thread_local uintptr_t __sancov_lowest_stack;\n");
  }
  return Join(hooks, "");
}

class Writer : ProgramWriter {
 public:
  Writer(const Script& script, const Kernel& kernel)
      : ProgramWriter(script, {"{", "}", "NAN", "INFINITY", "// ", Unpack}), kernel_(kernel) {}

  std::string Program(const std::string& file) {
    std::string calls, fresh;
    std::vector<std::string> names;
    for (size_t count = 0; const ScriptCall& call : script_.calls) {
      const std::string suffix = script_.calls.size() == 1 ? "" : std::to_string(++count);
      calls += CallText(call, suffix);
      (call.needs_fresh_process ? fresh : names.emplace_back()) = fmt::format("Call{}()", suffix);
    }
    const std::string hooks = CoverageHooks(kernel_.target().target);
    if (!hooks.empty()) features_.insert("coverage");
    if (kernel_.descriptor().device.starts_with("cuda")) features_.insert("cuda");
    return FillTemplate(kTemplate, {{"COMMAND", CompileCommand(file)},
                                    {"ABI", Declarations()},
                                    {"HOOKS", hooks},
                                    {"PLUGIN", Quoted(kernel_.target().target)},
                                    {"NAME", Quoted(kernel_.target().name)},
                                    {"CALLS", calls},
                                    {"FRESH", fresh},
                                    {"NAMES", Join(names, ", ")}});
  }

 private:
  // People paste this into a shell, so it names the file only if no shell or compiler could misread the name.
  std::string CompileCommand(const std::string& file) const {
    const fs::path name = fs::path(file).filename();
    const bool plain = (name.extension() == ".cc" || name.extension() == ".cpp") && !name.string().starts_with('-') &&
                       std::ranges::all_of(name.string(), [](unsigned char letter) {
                         return std::isalnum(letter) != 0 || letter == '.' || letter == '_' || letter == '-';
                       });
    const char* exports = !Has("coverage") ? "" : Has("cuda") ? " -Xcompiler -rdynamic" : " -rdynamic";
    return fmt::format("{} -std=c++17 {} -o repro -ldl{}{}", Has("cuda") ? "nvcc" : "c++",
                       plain ? name.string() : "repro.cc", Has("packed") ? " -lz" : "", exports);
  }

  std::string Inputs(const ScriptCall& call, const std::string& extents) {
    std::string text = fmt::format("  FillWithNan({});\n", extents);
    for (const ScriptTensor& tensor : call.tensors) {
      const Tensor& view = tensor.view;
      text += fmt::format("  Add(\"{}\", {}, {}, {{{}}}, {{{}}}{}{});\n", tensor.name, tensor.at, TypeName(view.dtype),
                          fmt::join(view.Shape(), ", "),
                          fmt::join(view.strides.begin(), view.strides.begin() + view.rank, ", "),
                          tensor.values ? ", " + List(tensor.values, 2) : "",
                          tensor.values && tensor.first > 0 ? fmt::format(", {}", tensor.first) : "");
    }
    return text;
  }

  std::string Run(const Call& call) const {
    std::vector<attnfuzz_option> options = OptionsOf(call);
    const attnfuzz_options o = TakeFixedOptions(options);
    std::vector<std::string> named, params;
    for (const auto& [name, value] : options) named.push_back(fmt::format("{{{}, {}}}", Quoted(name), value));
    for (const auto& [name, value] : call.params)
      params.push_back(fmt::format("{{{}, {}}}", Quoted(name), Quoted(value)));
    return fmt::format("Run({{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}}, {{{}}}, {{{}}})", o.size,
                       o.form, o.layout, o.causal, o.window_align, o.has_scale, Number(DType::kF64, o.scale),
                       o.window_left, o.window_right, o.max_q_len, o.max_kv_len, o.start_pos, o.block_q, o.block_k,
                       fmt::join(named, ", "), fmt::join(params, ", "));
  }

  std::string Compare(const char* name, const ScriptAnswer& answer) {
    features_.insert("compare");
    const int64_t width = std::ssize(answer.exact) / std::ssize(answer.rows);
    std::string rows = CountsFromZero(answer.rows) && answer.row_budget.empty()
                           ? ""
                           : fmt::format(", /*rows=*/{}, {}", List(answer.rows, 4), width);
    if (!answer.row_budget.empty()) rows += fmt::format(", /*row_budget=*/{}", List(answer.row_budget, 1, 4));
    return fmt::format(R"(Compare("{}", /*exact=*/{}, /*budget=*/{}{}))", name, List(answer.exact, width, 4),
                       List(answer.budget, width, 4), rows);
  }

  std::string Judged(const ScriptCall& call) {
    std::string marks, text;
    if (Has("own-append")) text += fmt::format("    {};\n", AppendCheck(call, "ExpectSameCodes", "CheckAppend()", 4));
    if (call.partial) text += "    // The answer is given for some of the rows only.\n";
    for (const Output& output : kOutputs) {
      if (Has("unwritten") && kernel_.descriptor().outputs[output.id] && call.call.attention.Has(output)) {
        marks += fmt::format("  MarkUnwritten(t[\"{}\"]);\n", output.name);
        text += fmt::format("    ExpectWritten(t[\"{}\"]);\n", output.name);
      }
      if (call.answers[output.id].exact.empty()) continue;
      text += fmt::format("    {}{};\n", call.rms_limit && output.id == kOut ? "const double rms = " : "",
                          Compare(output.name, call.answers[output.id]));
    }
    for (const SharedRows& shared : call.shared) {
      text += fmt::format("    ExpectSameBits(\"{}\", first + {}, /*rows=*/{}, {});\n", kOutputs[shared.output].name,
                          shared.place, List(shared.rows, 4), shared.width);
    }
    if (call.rms_limit) {
      text += fmt::format("    Tell(rms <= {0}, \"RMS error \" + std::to_string(rms / {0}) + \" times its limit\");\n",
                          *call.rms_limit);
    }
    if (!call.nan_rows.empty()) text += fmt::format("    ExpectNan({});\n", List(call.nan_rows, 4));
    return fmt::format("{}  const bool served = Served({});\n  if (served) {{\n{}  }}\n", marks, Run(call.call), text);
  }

  // Puts a check of memory round the statements. A declined call may leave anything in its cache.
  std::string WatchingMemory(const ScriptCall& call, const std::string& inputs, const std::string& extents,
                             const std::string& statements) const {
    const bool appends = Has("append") && call.check == Step::kWithinBudget;
    const std::string snapshot = fmt::format(R"(TakeSnapshot(extents, {{{}{}}}))", OutputNames(call),
                                             Has("append") && !appends ? CacheNames(call) : "");
    return fmt::format(
        "  const Numbers extents = {0};\n{1}  const Snapshot want = {2};\n  {3}();\n{4}"
        "  {5}ExpectMemory(want, {2});\n",
        extents, appends ? "  AppendToCache(t[\"k\"], t[\"k_cache\"]), AppendToCache(t[\"v\"], t[\"v_cache\"]);\n" : "",
        snapshot, inputs, statements, appends ? "if (served) " : "");
  }

  std::string CallText(const ScriptCall& call, const std::string& suffix) {
    const std::string inputs = "Tensors" + suffix, extents = List(call.extents, 2);
    std::string body;
    if (call.check == Step::kNothing) {
      body =
          fmt::format("  // An earlier call, which matters only for what it leaves behind.\n  {};\n", Run(call.call));
    } else if (call.check == Step::kRejected) {
      body = fmt::format(
          "  const bool rejected = {} != ATTNFUZZ_OK;\n"
          "  Tell(rejected, rejected ? \"the invalid call was rejected\" : \"the call is invalid, but it was "
          "served\");\n",
          Run(call.call));
    } else {
      body = Judged(call);
    }
    if (call.check != Step::kNothing && Has("memory")) body = WatchingMemory(call, inputs, extents, body);
    const std::string comment = call.relation.empty() ? "" : fmt::format("  // The same, {}.", call.relation);
    return fmt::format("\nvoid {0}() {{{4}\n{1}}}\n\nvoid Call{2}() {{\n  {0}();\n{3}}}\n", inputs,
                       Inputs(call, extents), suffix, body, comment);
  }

  const Kernel& kernel_;
};

}  // namespace

std::string CppProgram(const Script& script, const Kernel& kernel, const std::string& file) {
  return Writer(script, kernel).Program(file);
}

}  // namespace attnfuzz
