#include "emit/emit.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/errors.h"
#include "cases/encodings/append.h"
#include "cases/recipe/case_text.h"
#include "emit/gradients.h"
#include "emit/row_numbers.h"
#include "emit/script.h"
#include "emit/source_text.h"
#include "harness/interrupt.h"
#include "harness/pairs.h"
#include "invariants/difference.h"

namespace attnfuzz {
namespace {

constexpr int64_t kFarBytes = int64_t{1} << 30;
constexpr int64_t kMaxTries = 200, kSteadyFailures = 20, kMaxRepeats = 100'000, kDefaultHangSeconds = 30;
constexpr double kTrySeconds = 2;

struct Observation {
  Result result;  // The first failure, if there was one.
  int64_t runs = 0, failures = 0;
};

// Runs the case again and again in one worker, as the program would, to see whether it fails every time.
Observation Observe(Trial& trial, Kernel& kernel, Invariants invariants, bool known_flaky) {
  Observation seen;
  for (const double deadline = Now() + kTrySeconds; seen.runs < kMaxTries && seen.failures < kSteadyFailures;) {
    Result result = *trial.Run(kernel, {}, invariants);
    const Verdict verdict = result.verdict;
    if (seen.failures == 0) seen.result = std::move(result);
    ++seen.runs;
    seen.failures += IsFailure(verdict) ? 1 : 0;
    if (verdict == Verdict::kCrash || verdict == Verdict::kHang) break;
    if (Now() > deadline && (seen.failures > 0 || !known_flaky)) break;
  }
  return seen;
}

// Enough to see a flaky failure about twenty times.
int64_t Repeats(const Observation& seen, const std::optional<Finding>& finding) {
  const bool stored = finding && finding->reruns > 0;
  if (!stored && (seen.failures == 0 || seen.failures == seen.runs)) return 1;
  const int64_t runs = seen.runs + (stored ? finding->reruns : 0);
  const int64_t failures = seen.failures + (stored ? finding->recurred : 0);
  return std::clamp(20 * runs / std::max<int64_t>(failures, 1), kMaxTries, kMaxRepeats);
}

int64_t FirstPage(const Frame& frame, const Slot& slot) {
  const Slot* table = frame.Find("block_table");
  if (table == nullptr || frame.call().storage.page_order != PageOrder::kFar || slot.tensor.rank != 4 ||
      slot.name == "mask")
    return 0;
  const auto* pages = reinterpret_cast<const int32_t*>(table->tensor.data);
  return std::accumulate(pages, pages + table->tensor.Count(), slot.tensor.shape[0] - 1,
                         [](int64_t least, int64_t page) { return std::min(least, page); });
}

ScriptTensor TensorOf(const Frame& frame, const Slot& slot) {
  ScriptTensor tensor{slot.name, slot.tensor, slot.offset, FirstPage(frame, slot)};
  tensor.view.data = nullptr;
  if (!slot.write || slot.tensor.Count() == 0) return tensor;
  Tensor held = slot.tensor.Slice(0, tensor.first, slot.tensor.shape[0] - tensor.first);
  for (int axis = 0; axis < held.rank; ++axis) held.shape[axis] = held.strides[axis] == 0 ? 1 : held.shape[axis];
  tensor.values = held.As(held.dtype);
  return tensor;
}

// Lays the call out as the harness does, and copies what it finds there.
ScriptCall& AddCall(Script& script, Call call, Step::Check check) {
  ScriptCall& added = script.calls.emplace_back(ScriptCall{check, std::move(call)});
  Frame frame(added.call);
  Arena arena;
  frame.Write(arena.Reserve(frame.bytes()));
  script.bytes = std::max(script.bytes, frame.bytes());
  for (const Slot& slot : frame.slots()) {
    added.tensors.push_back(TensorOf(frame, slot));
    for (const Extent& extent : slot.extents) {
      const bool adjoins = !added.extents.empty() && extent.begin <= added.extents.back() + 64;
      if (!adjoins) added.extents.insert(added.extents.end(), {extent.begin, 0});
      added.extents.back() = extent.begin + extent.size;
    }
  }
  return added;
}

// Every row of a small answer. Of a large one, the worst, then others that failed, then some spread evenly.
std::set<size_t> ChooseRows(const Expected& expected, const Judgement& judgement, bool all) {
  const size_t count = expected.rows.size();
  const size_t room =
      all ? count : std::max<int64_t>(kMaxAnswerElements / std::max<int64_t>(expected[kOut].width, 1), 4);
  std::set<size_t> chosen;
  if (judgement.worst && judgement.worst->row < count) chosen.insert(judgement.worst->row);
  for (const size_t row : judgement.failed_rows) {
    if (chosen.size() < room / 2) chosen.insert(row);
  }
  const size_t spread = count <= room ? count : room - chosen.size();
  for (size_t n = 0; n < spread; ++n) chosen.insert(n * (count - 1) / std::max<size_t>(spread - 1, 1));
  return chosen;
}

void AddUniformRow(ScriptAnswer& answer, int64_t row, int64_t width, double exact, double budget) {
  answer.rows.push_back(row);
  answer.exact.insert(answer.exact.end(), width, exact);
  answer.budget.insert(answer.budget.end(), width, budget);
}

void AddRow(ScriptCall& call, const Expected& expected, size_t index, std::span<const RowNumbers> numbers,
            const Kernel& kernel) {
  const ExpectedRow& row = expected.rows[index];
  const EmptyRows empty_rows = EmptyRowsFor(call.call.attention, kernel.rules().empty_rows);
  const auto allowed = [&](double budget) {
    return !row.decided ? kInfinity : kernel.settings().track_only ? kAnyFiniteError : budget;
  };
  ScriptAnswer& out = call.answers[kOut];
  const int64_t number = numbers[kOut].Of({row.batch, row.head, row.query}), width = expected[kOut].width;
  if (row.nan && width > 0) call.nan_rows.push_back(number);
  if (row.empty && empty_rows != EmptyRows::kAny)
    AddUniformRow(out, number, width, empty_rows == EmptyRows::kZero ? 0 : std::nan(""), 0);
  for (const Output& output : kForwardOutputs) {
    if (!(output.id == kOut ? row.live : row.decided && kernel.descriptor().outputs[output.id])) continue;
    const ExpectedOutput& from = expected[output.id];
    ScriptAnswer& answer = call.answers[output.id];
    answer.rows.push_back(numbers[output.id].Of({row.batch, row.head, row.query}));
    std::copy_n(from.Exact(index), from.width, std::back_inserter(answer.exact));
    std::transform(from.Budget(index), from.Budget(index + 1), std::back_inserter(answer.budget), allowed);
  }
  if (row.decided && row.row_budget < kInfinity && !kernel.settings().track_only) {
    out.row_budget.resize(out.rows.size(), kInfinity);
    out.row_budget.back() = row.row_budget;
  }
}

// The first of each sequence, in the first head.
void AddPaddedRows(ScriptCall& call, const RowNumbers& numbers, EmptyRows rule) {
  const Attention& a = call.call.attention;
  if (rule == EmptyRows::kAny || IsPacked(call.call.storage.form) || a.q_heads() == 0) return;
  for (int64_t b = 0; b < std::min(a.batch(), kMaxAnswerElements / std::max<int64_t>(a.v_dim(), 1)); ++b) {
    if (a.QLen(b) == a.q.shape[2]) continue;
    AddUniformRow(call.answers[kOut], numbers.Of({b, 0, a.QLen(b)}), a.v_dim(), rule == EmptyRows::kZero ? 0 : kNan, 0);
  }
}

// --max-rms in the output's own units, by the ratio that the judge found between the two.
double RmsLimit(const Expected& expected, const Outputs& output, double max_rms, double rms) {
  double squares = 0, count = 0;
  for (size_t n = 0; n < expected.rows.size(); ++n) {
    const ExpectedRow& row = expected.rows[n];
    for (int64_t d = 0; row.decided && d < expected[kOut].width; ++d, ++count)
      squares += std::pow(output[kOut].Get(row.batch, row.head, row.query, d) - expected[kOut].Exact(n)[d], 2);
  }
  return std::sqrt(squares / count) * max_rms / rms;
}

void AddAppended(ScriptCall& call, const Appended& appended) {
  for (const Operand* tokens : {&appended.k, &appended.v}) {
    if (tokens == &appended.v && call.call.storage.v_in_k) continue;
    const auto& [batch, heads, count, width] = tokens->values.shape;
    for (int64_t row = 0; row < batch * heads * count; ++row) {
      call.appended.resize(call.appended.size() + width);
      Dequantize(tokens->values, tokens->scales, row / count / heads, row / count % heads, row % count,
                 call.appended.data() + call.appended.size() - width);
    }
  }
}

void AddAnswer(ScriptCall& call, Trial& trial, size_t step, const Kernel& kernel, const Result& result) {
  const bool returned = step < result.outputs.size();
  const Judgement judgement = returned ? trial.Check(step, result.outputs[step], kernel) : Judgement{};
  if (call.call.attention.k_scales && call.call.storage.form == Form::kCache) {
    if (!returned) return;  // The answer depends on codes that the kernel has yet to get right.
    AddAppended(call, *result.outputs[step].appended);
  }
  const Expected& expected = trial.Answer(step, kernel);
  if (IsPastMaxRms(result.verdict, result.message) && step == result.step)
    call.rms_limit = RmsLimit(expected, result.outputs[step], *kernel.settings().max_rms, judgement.figures[kOut].rms);
  const RowNumbers numbers[] = {{call, kOutputs[kOut]}, {call, kOutputs[kLse]}};
  const std::set<size_t> chosen = ChooseRows(expected, judgement, call.rms_limit || kernel.settings().all_rows);
  call.partial = expected.sampled || chosen.size() < expected.rows.size();
  for (const size_t index : chosen) AddRow(call, expected, index, numbers, kernel);
  ScriptAnswer& out = call.answers[kOut];
  // Padded, or not finite and outside the sample.
  if (judgement.worst && judgement.worst->row == expected.rows.size() && !IsGradient(judgement.worst->output)) {
    const Worst& worst = *judgement.worst;
    const auto [b, h, i, d] = worst.index;
    AddUniformRow(out, numbers[kOut].Of({b, h, i}), expected[kOut].width, worst.padded ? worst.want : 0,
                  worst.padded ? 0 : kInfinity);
  }
  for (const Output& output : kGradients) {
    if (!call.call.attention.Has(output) || !kernel.descriptor().outputs[output.id]) continue;
    AddGradient(call, output, expected.gradients[output.id], returned ? result.outputs[step][output.id] : Tensor(),
                judgement.worst, kernel.settings());
  }
  AddPaddedRows(call, numbers[kOut], kernel.rules().padded_rows);
  if (!out.row_budget.empty()) out.row_budget.resize(out.rows.size(), kInfinity);
}

// Adds a call that must agree with `original`, which is the script's already.
void AddRelative(Script& script, ScriptCall& original, const Relative& relative, const Kernel& kernel) {
  ScriptCall& added = AddCall(script, relative.call, Step::kWithinBudget);
  added.relation = relative.text;
  added.needs_fresh_process = relative.needs_fresh_worker;
  for (const Output& output : kOutputs) {
    const Attention& a = relative.call.attention;
    if (!a.Has(output) || !kernel.descriptor().outputs[output.id] || a.Width(output) == 0) continue;
    const RowNumbers first(original, output), second(added, output);
    SharedRows ours{output.id, script.shared_numbers, a.Width(output)};
    SharedRows theirs = ours;
    ForEachSharedRow(relative, output, [&](const OutputRow& own, const OutputRow& row) {
      if (IsUnspecified(a, output, row, LeavesEmptyRowsOpen(kernel))) return;
      ours.rows.push_back(first.Of(own));
      theirs.rows.push_back(second.Of(row));
    });
    if (ours.rows.empty()) continue;
    script.shared_numbers += 1 + std::ssize(ours.rows) * ours.width;
    original.shared.push_back(std::move(ours));
    added.shared.push_back(std::move(theirs));
  }
}

// The one that differs, or if none does any more, all.
void AddRelatives(Script& script, Trial& trial, const Kernel& kernel, InvariantId invariant, const Result& result) {
  ScriptCall& original = script.calls.back();
  const std::vector<Relative> relatives = trial.RelativesFor(invariant, kernel);
  for (size_t n = 0; n < relatives.size(); ++n)
    if (!result.invariant || n == result.relative) AddRelative(script, original, relatives[n], kernel);
}

// `kind` is that of the fault that the program is to show. Where `seen` is of another, every form of it is checked for.
void ChooseFeatures(Script& script, Verdict kind, const Result& seen) {
  const auto need = [&](const char* feature, bool needed) {
    if (needed) script.features.insert(feature);
  };
  const ScriptCall& last = script.calls.back();
  const bool appends = last.call.storage.form == Form::kCache;
  need("unwritten", kind == Verdict::kMemory && (seen.is_unwritten || seen.verdict != kind));
  need("memory", (kind == Verdict::kMemory && !seen.is_unwritten) || appends);
  const Scales& scales = last.call.attention.k_scales;
  need("append", appends && (!scales || last.check == Step::kRejected));
  if (appends && scales && last.check != Step::kRejected) {
    script.features.insert({"own-append", std::string(scales.encoding().name)});
    need("own-scales", scales.IsPerToken());
    need("v-in-k", last.call.storage.v_in_k);
    need("held-scales", scales.encoding().holds_scale);
    need("fp4", scales.encoding().block > 0 && !scales.encoding().holds_scale);
    need("byte-codes", scales.encoding().block == 0);
  }
  need("backward",
       std::ranges::any_of(script.calls, [](const ScriptCall& call) { return !!call.call.attention.dout; }));
  need("hang", kind == Verdict::kHang);
  need("crash", kind == Verdict::kCrash);
  need("exit", kind == Verdict::kCrash && seen.signal == 0);
  need("refused", kind == Verdict::kRefused);
  need("flaky", script.repeats > 1);
  need("far", script.bytes > kFarBytes);
  need("invalid", last.check == Step::kRejected);
  for (const ScriptCall& call : script.calls) {
    need("same-bits", !call.shared.empty());
    need("fresh", call.needs_fresh_process);
    need("nan-rows", !call.nan_rows.empty());
    need("bytes", static_cast<bool>(call.call.attention.k_scales));
    need("same-codes", !call.appended.empty());
    need("rms", call.rms_limit.has_value());
    need("row-budget", !call.answers[kOut].row_budget.empty());
  }
}

std::vector<std::string> Heading(const Kernel& kernel, const Case& c, Verdict kind, const std::string& detail) {
  std::vector<std::string> versions;
  for (const auto& [name, version] : kernel.descriptor().versions) versions.push_back(name + " " + version);
  std::vector<std::string> lines = {"kernel   " + kernel.name(), "case     " + CaseLine(c),
                                    fmt::format("seen     {}{}{}", Name(kind), detail.empty() ? "" : ": ", detail)};
  if (!versions.empty()) lines.push_back(fmt::format("with     {}", fmt::join(versions, ", ")));
  if (const OutputAllowances& allow = kernel.rules().allow) {
    lines.push_back(fmt::format("allowing {}", fmt::join(AllowanceNames(allow), ", ")));
  }
  std::ranges::transform(lines, lines.begin(), CommentText);
  return lines;
}

}  // namespace

Emitted Emit(Language language, const Settings& settings, const Case& c, const std::optional<Finding>& finding,
             const std::string& file) {
  const bool python = FindTarget(settings).python;
  if (python != (language == Language::kPython)) {
    throw InputError("{} is a {} kernel: use --emit {}", settings.kernel, python ? "Python" : "native",
                     python ? "python" : "cpp");
  }
  Kernel kernel(settings);
  Trial trial(WithParams(c, settings));
  const Domain& domain = kernel.descriptor().domain;
  if (!trial.RestatedFor(kernel))
    throw InputError("{} does not take this case: it needs {}", kernel.name(), domain.Broken(trial.c())->text);
  const bool known_flaky = finding && finding->reruns > 0;
  Observation seen = Observe(trial, kernel, finding ? Only(finding->invariant) : kernel.invariants(), known_flaky);
  if (seen.result.culprit) {
    trial = Trial(*seen.result.culprit);
    seen = Observe(trial, kernel, {}, known_flaky);
  }
  const Result& result = seen.result;
  if (seen.failures > 0) trial.Confirm(kernel, result);

  // The program for a fault that has gone still checks for it.
  const bool recalled = seen.failures == 0 && finding;
  const Verdict kind = recalled ? finding->kind : result.verdict;
  const std::string detail = recalled ? finding->detail : result.Detail();
  Script script{.heading = Heading(kernel, trial.c(), kind, detail), .repeats = Repeats(seen, finding)};
  script.seconds = recalled ? kDefaultHangSeconds : result.ns / 1'000'000'000 + 1;
  const std::optional<InvariantId> invariant = recalled ? finding->invariant : result.invariant;
  for (const Step& step : StepsOf(trial.c())) {
    ScriptCall& call = AddCall(script, trial.CallFor(step, kernel), step.check);
    if (step.check == Step::kWithinBudget && !invariant) AddAnswer(call, trial, step.index, kernel, result);
  }
  if (invariant) AddRelatives(script, trial, kernel, *invariant, result);
  ChooseFeatures(script, kind, result);
  return {python ? PythonProgram(script, kernel) : CppProgram(script, kernel, file), std::move(seen.result)};
}

}  // namespace attnfuzz
