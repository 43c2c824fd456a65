#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/errors.h"
#include "base/words.h"
#include "emit/script.h"
#include "emit/source_text.h"

namespace attnfuzz {
namespace {

constexpr std::string_view kTemplate =
#include "emit/python.inc"
    ;

std::string Unpack(DType dtype, int64_t count) {
  constexpr std::string_view kStructCodes = "fe-d?iqHbB";
  return fmt::format("unpacked(\"<{}{}\",", count, kStructCodes[static_cast<int>(dtype)]);
}

// What Kernel::Source gives, in its parts.
struct Source {
  explicit Source(std::string_view text) : torch(text.starts_with("# arrays: torch\n")) {
    const size_t head = text.find('\n') + 1, at = text.rfind(torch ? "\n@torch.no_grad()\ndef run(" : "\ndef run(");
    if (at == std::string_view::npos) throw InternalError("the worker's source text does not define run");
    preamble = text.substr(head, at - head);
    run = text.substr(at + 1);
  }

  bool torch;
  std::string preamble, run;
};

class Writer : ProgramWriter {
 public:
  Writer(const Script& script, Kernel& kernel)
      : ProgramWriter(script, {"[", "]", "nan", "inf", "# ", Unpack}), kernel_(kernel) {}

  std::string Program() {
    std::string calls, fresh;
    std::vector<std::string> names;
    for (size_t count = 0; const ScriptCall& call : script_.calls) {
      const std::string suffix = script_.calls.size() == 1 ? "" : fmt::format("_{}", ++count);
      calls += CallText(call, suffix);
      (call.needs_fresh_process ? fresh : names.emplace_back()) = "one_call" + suffix;
    }
    if (Has("invalid")) features_.erase("append");
    if (Has("packed") || Has("held-scales")) features_.insert("struct");
    if (Has("crash") || Has("hang")) features_.insert("faults");
    if (!Has("invalid") && (Has("unwritten") || !kernel_.target().bundled)) features_.insert("perturb");
    return FillTemplate(kTemplate, {{"ENVIRONMENT", Environment()},
                                    {"KERNEL", fmt::format("{}\n\n\n{}", Trim(preamble_), fmt::join(runs_, "\n\n"))},
                                    {"CALLS", calls},
                                    {"FRESH", fresh},
                                    {"NAMES", fmt::format("[{}]", fmt::join(names, ", "))}});
  }

 private:
  // A fault may depend on how the work is shared among threads.
  std::string Environment() const {
    std::vector<std::string> lines;
    for (const std::string_view name : {"OMP_NUM_THREADS", "ATTNFUZZ_THREADS"}) {
      if (name.starts_with("ATTNFUZZ") && preamble_.find(name) == std::string::npos) continue;
      lines.push_back(fmt::format(R"(os.environ.setdefault("{}", "{}"))", name, kernel_.settings().threads));
    }
    return Join(lines, "\n");
  }

  // Returns the name of the function that makes the call. All calls share the imports, but a later one may bring
  // helper functions of its own.
  std::string AddSource(const Source& source, const std::string& suffix) {
    if (source.torch) features_.insert("torch");
    if (preamble_.empty()) preamble_ = source.preamble;
    for (size_t at = source.preamble.find("\ndef "); at != std::string::npos;) {
      const size_t next = source.preamble.find("\ndef ", at + 1);
      const std::string function = source.preamble.substr(at, next - at);
      if (preamble_.find(Trim(function)) == std::string::npos) preamble_ += '\n' + function;
      at = next;
    }
    const auto [known, added] = run_names_.emplace(source.run, "run" + suffix);
    if (added) runs_.push_back(std::string(source.run).insert(source.run.find("(t):"), suffix));
    return known->second;
  }

  std::string TypeName(DType dtype) {
    const std::string_view name = kDTypeNames[static_cast<int>(dtype)].numpy;
    if (Has("torch")) return fmt::format("torch.{}", name);
    if (dtype != DType::kBF16 && dtype < DType::kE4M3) return fmt::format("\"{}\"", name);
    features_.insert("ml_dtypes");
    return fmt::format("ml_dtypes.{}", name);
  }

  std::string Inputs(const ScriptCall& call, const std::string& extents, OutputSet given) {
    std::string text = fmt::format("    fill_with_nan({})\n    return {{\n", extents);
    for (const ScriptTensor& tensor : call.tensors) {
      if (const auto output = FindOutput(tensor.name); output && !given[*output] && !Has("memory")) continue;
      const Tensor& view = tensor.view;
      text += fmt::format("        \"{}\": strided({}, {}, [{}], [{}]{}{}),\n", tensor.name, tensor.at,
                          TypeName(view.dtype), fmt::join(view.Shape(), ", "),
                          fmt::join(view.strides.begin(), view.strides.begin() + view.rank, ", "),
                          tensor.values ? ", " + List(tensor.values, 8) : "",
                          tensor.values && tensor.first > 0 ? fmt::format(", first={}", tensor.first) : "");
    }
    return text + "    }\n";
  }

  std::string Compare(const char* name, const ScriptAnswer& answer, size_t indent) {
    features_.insert("compare");
    const int64_t width = std::ssize(answer.exact) / std::ssize(answer.rows);
    std::string more = CountsFromZero(answer.rows) ? "" : fmt::format(", rows={}", List(answer.rows, indent));
    if (!answer.row_budget.empty()) more += fmt::format(", row_budget={}", List(answer.row_budget, 1, indent));
    if (!more.empty()) more += fmt::format(", width={}", width);
    return fmt::format(R"(compare("{0}", got["{0}"], exact={1}, budget={2}{3}))", name,
                       List(answer.exact, width, indent), List(answer.budget, width, indent), more);
  }

  // A function may leave out any output but the first.
  std::string Judged(const ScriptCall& call, const std::string& run, OutputSet given) {
    std::string marks, text = fmt::format("    got = result_of({}, t)\n", run);
    if (Has("own-append"))
      text += fmt::format("    {}\n", AppendCheck(call, "expect_same_codes", "check_append(t)", 4));
    if (call.partial) text += "    # The answer is given for some of the rows only.\n";
    for (const Output& output : kOutputs) {
      const std::string start =
          output.id == kOut ? "    " : fmt::format("    if \"{}\" in got:\n        ", output.name);
      if (Has("unwritten") && (given[output.id] || (IsGradient(output.id) && call.call.attention.Has(output)))) {
        if (given[output.id]) marks += fmt::format("    mark_unwritten(t[\"{}\"])\n", output.name);
        text += fmt::format("{0}expect_written(\"{1}\", got[\"{1}\"], t)\n", start, output.name);
      }
      for (const SharedRows& shared : call.shared) {
        if (shared.output != output.id) continue;
        text += fmt::format("{0}expect_same_bits(\"{1}\", got[\"{1}\"], key={2}, rows={3}, width={4})\n", start,
                            output.name, shared.place, List(shared.rows, output.id == kOut ? 4 : 8), shared.width);
      }
      if (call.answers[output.id].exact.empty()) continue;
      text += fmt::format("{}{}{}\n", start, call.rms_limit && output.id == kOut ? "rms = " : "",
                          Compare(output.name, call.answers[output.id], output.id == kOut ? 4 : 8));
    }
    if (call.rms_limit) {
      text += fmt::format("    tell(rms <= {0}, f\"RMS error {{rms:.4g}}, limit {0:.4g}\")\n", *call.rms_limit);
    }
    if (!call.nan_rows.empty()) text += fmt::format("    expect_nan(got[\"out\"], rows={})\n", List(call.nan_rows, 4));
    return marks + text;
  }

  // For a call whose result does not matter: the statements that follow a rejection and a return.
  static std::string Attempt(const std::string& run, std::string_view rejected, std::string_view returned) {
    return fmt::format("    try:\n        {}(t)\n    except Exception as error:\n        {}\n{}", run, rejected,
                       returned.empty() ? "" : fmt::format("    else:\n        {}\n", returned));
  }

  // Puts a check of memory round the statements. A rejected call may leave anything in its cache.
  std::string WatchingMemory(const ScriptCall& call, const std::string& inputs, const std::string& extents,
                             const std::string& statements) const {
    const bool invalid = call.check == Step::kRejected;
    std::vector<std::string> starts;
    for (const ScriptTensor& tensor : call.tensors) starts.push_back(fmt::format("\"{}\": {}", tensor.name, tensor.at));
    return fmt::format(
        "    extents, free = {0}, [{6}{1}]\n{2}    want = snapshot(t, extents, free)\n    t = {3}()\n{4}"
        "    expect_memory(want, snapshot(t, extents, free), {{{5}}})\n",
        extents, invalid && Has("append") ? CacheNames(call) : "",
        !invalid && Has("append") ? "    append_to_cache(t)\n" : "", inputs, statements, fmt::join(starts, ", "),
        OutputNames(call));
  }

  std::string CallText(const ScriptCall& call, const std::string& suffix) {
    const Source source(kernel_.Source(call.call));
    const std::string run = AddSource(source, suffix), inputs = "tensors" + suffix;
    const std::string extents = List(call.extents, 4);
    OutputSet given;  // Those that the program needs a tensor for.
    for (const Output& output : kOutputs)
      given[output.id] =
          output.id == kOut || source.run.find(fmt::format("t[\"{}\"]", output.name)) != std::string::npos;
    std::string body;
    if (call.check == Step::kNothing) {
      body = "    # An earlier call, which matters only for what it leaves behind.\n" +
             Attempt(run, R"(print("an earlier call raised", repr(error)))", "");
    } else if (call.check == Step::kRejected) {
      body = Attempt(run, R"(tell(True, f"the invalid call was rejected: {error!r}"))",
                     R"(tell(False, "the call is invalid, but it returned without an error"))");
    } else {
      body = Judged(call, run, given);
    }
    if (call.check != Step::kNothing && Has("memory")) body = WatchingMemory(call, inputs, extents, body);
    const std::string comment = call.relation.empty() ? "" : fmt::format("  # The same, {}.", call.relation);
    return fmt::format("\n\ndef {0}():{4}\n{1}\n\ndef one_call{2}():\n    t = {0}()\n{3}", inputs,
                       Inputs(call, extents, given), suffix, body, comment);
  }

  Kernel& kernel_;
  std::string preamble_;
  std::vector<std::string> runs_;
  std::map<std::string, std::string> run_names_;  // By the function's text.
};

}  // namespace

std::string PythonProgram(const Script& script, Kernel& kernel) { return Writer(script, kernel).Program(); }

}  // namespace attnfuzz
