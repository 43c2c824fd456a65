#include "harness/trial.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "cases/encodings/append.h"
#include "cases/recipe/footprint.h"
#include "cases/recipe/restate.h"
#include "harness/pairs.h"
#include "oracles/gradients/gradients.h"
#include "oracles/quantization.h"
#include "oracles/sample.h"

namespace attnfuzz {
namespace {

// Among fewer elements, chance decides the RMS error.
constexpr int64_t kMinRmsElements = 256;
// A larger case gains little from being made early, and would take its memory beside that of others.
constexpr double kMostQueuedWork = 1e8;

bool ExceedsMaxRms(const Judgement& judgement, const Expected& expected, const Settings& settings) {
  return settings.max_rms && judgement.figures[kOut].rms > *settings.max_rms &&
         std::ranges::count(expected.rows, true, &ExpectedRow::decided) * expected[kOut].width >= kMinRmsElements;
}

// One of a gradient that the row adds to, or may.
std::optional<GradientElement> DrawElement(const Attention& a, const ExpectedRow& row, Random& random) {
  const Output& output = kOutputs[random.Between(kDq, a.sinks ? kDsinks : kDv)];
  if (output.id == kDsinks) return GradientElement{kDsinks, {row.head}};
  if (a.Width(output) == 0 || a.KvLen(row.batch) == 0) return std::nullopt;
  const int64_t key = random.Between(0, a.KvLen(row.batch) - 1), channel = random.Between(0, a.Width(output) - 1);
  if (output.id == kDq) return GradientElement{kDq, {row.batch, row.head, row.query, channel}};
  return GradientElement{output.id, {row.batch, a.KvHead(row.head), key, channel}};
}

// A gradient that still holds kFreshPoison is first known by its budget.
void NoteUnwritten(Result& result, DType dtype) {
  const uint16_t bits[] = {kFreshPoison, kFreshPoison};
  if (result.worst->got != Load(dtype, bits)) return;
  const std::string detail = result.Detail();
  result.message = detail.substr(0, detail.find(' ')) + " was left unwritten";
  result.verdict = Verdict::kMemory;
  result.is_unwritten = true;
}

void AddJudgement(Result& result, size_t step, const Judgement& judgement, const Expected& expected,
                  const Settings& settings) {
  result.sampled |= expected.sampled;
  result.max_score = std::max(result.max_score, expected.max_score);
  result.error.Raise(judgement.error);
  if (IsFailure(result.verdict)) return;

  const bool fails = IsFailure(judgement.verdict);
  const bool past_rms = !fails && judgement.forward == Verdict::kPass && ExceedsMaxRms(judgement, expected, settings);
  const double row_ratio = std::max(result.figures.row_ratio, judgement.figures.row_ratio);
  if (step == 0 || fails || past_rms || judgement.figures.ratio > result.figures.ratio)
    std::tie(result.figures, result.worst, result.step) = std::tie(judgement.figures, judgement.worst, step);
  result.figures.row_ratio = row_ratio;
  result.failed = fails ? judgement.failed : OutputSet();
  if (judgement.verdict != Verdict::kUndecided) result.verdict = judgement.verdict;
  if (!past_rms) return;
  const double rms = result.figures[kOut].rms;
  result.verdict = Verdict::kInaccurate;
  result.error = {rms, rms};
  result.message = fmt::format("rms {:.4g}, over --max-rms {}", rms, *settings.max_rms);
}

}  // namespace

std::optional<std::pair<Verdict, std::string>> VerdictByBehavior(const Response& response, Step::Check check) {
  if (response.kind == Response::kCrash) return std::pair(Verdict::kCrash, response.message);
  if (response.kind == Response::kHang) return std::pair(Verdict::kHang, response.message);
  if (check == Step::kNothing) return std::nullopt;
  const bool invalid = check == Step::kRejected, returned = response.kind == Response::kReturned;
  if (response.kind == Response::kNoRoom) return std::pair(Verdict::kRefused, response.message);
  if (response.kind == Response::kError && !invalid) return std::pair(Verdict::kError, response.message);
  if (returned && invalid) return std::pair(Verdict::kAcceptedInvalid, "returned from an invalid call");
  if (response.damage) return std::pair(Verdict::kMemory, response.damage->text);
  if (!returned) return std::pair(invalid ? Verdict::kPass : Verdict::kRefused, response.message);
  return std::nullopt;
}

uint64_t HashOutput(const Attention& attention, const Outputs& outputs, uint64_t hash) {
  for (const Output& output : kOutputs) {
    const Tensor& tensor = outputs[output.id];
    const auto& lengths = output.rows == Output::kByKey ? attention.kv_lens : attention.q_lens;
    if (lengths.empty() || !tensor || output.rows == Output::kByHead) {
      hash = HashElements(tensor, hash);
      continue;
    }
    for (int64_t b = 0; b < attention.batch(); ++b)
      hash = HashElements(tensor.Slice(0, b, 1).Slice(2, 0, lengths[b]), hash);
  }
  return hash;
}

void Result::SetBehavior(const std::pair<Verdict, std::string>& behavior, const Response& response) {
  std::tie(verdict, message) = behavior;
  signal = response.signal;
  is_unwritten = response.damage && response.damage->is_unwritten;
}

std::optional<OutputId> Result::FailedGradient() const {
  if (!IsFailure(verdict) || !message.empty()) return is_unwritten || invariant ? GradientOf(message) : std::nullopt;
  return worst && IsGradient(worst->output) ? std::optional(worst->output) : std::nullopt;
}

std::string Result::Detail() const {
  if (!message.empty() || !worst) return message;
  const auto& [b, h, i, d] = worst->index;
  if (worst->whole_row) {
    return fmt::format("out[{},{},{},:] is off by {:.3g}, exact length {:.3g}, row budget {:.2g}", b, h, i, worst->got,
                       worst->want, worst->budget);
  }
  const Output& output = kOutputs[worst->output];
  const std::string element =
      fmt::format("{}[{}]", output.name, fmt::join(std::span(worst->index).first(output.rank()), ","));
  if (verdict == Verdict::kEmptyRow)
    return fmt::format("{} = {:.4g} {}", element, worst->got,
                       worst->padded ? kInPaddedRow : "in a row that sees no key");
  if (verdict == Verdict::kNanHidden)
    return fmt::format("{} = {:.4g} in a row whose query holds a NaN", element, worst->got);
  // Enough digits to show the difference.
  const double gap = std::abs(worst->got - worst->want);
  const int digits = gap > 0 && worst->want != 0
                         ? static_cast<int>(std::clamp(std::log10(std::abs(worst->want) / gap) + 3, 4.0, 10.0))
                         : 4;
  return fmt::format("{0} = {1:.{4}g}, exact {2:.{4}g}, budget {3:.2g}", element, worst->got, worst->want,
                     worst->budget, digits);
}

bool IsPastMaxRms(Verdict verdict, std::string_view detail) {
  return verdict == Verdict::kInaccurate && detail.starts_with("rms ");
}

Case WithParams(Case c, const Settings& settings) {
  for (const auto& [name, values] : settings.params) {
    c.params.emplace(name, values.front());
    for (Case& earlier : c.before) earlier.params.emplace(name, values.front());
  }
  return c;
}

const std::vector<Call>& Trial::calls() {
  if (calls_.empty()) calls_ = ExpandSteps(case_);
  return calls_;
}

const Expected& Trial::Answer(size_t step, const Criteria& criteria) {
  const Settings& settings = criteria.settings;
  const std::optional<int64_t> suspect = settings.all_rows ? std::nullopt : suspect_;
  for (const Cached& cached : answers_) {
    const bool same_options =
        cached.exact == settings.exact && cached.all_rows == settings.all_rows && cached.suspect == suspect;
    if (cached.step == step && cached.rules == criteria.rules && same_options) return cached.expected;
  }
  answers_.push_back({step, settings.exact, settings.all_rows, suspect, criteria.rules,
                      ExpectFor(criteria, calls()[step].attention, suspect)});
  return answers_.back().expected;
}

void Trial::Adopt(size_t step, const Outputs& outputs) {
  suspect_ = SuspectKeyHead(calls()[step].attention, outputs);
  if (!outputs.appended) return;
  uint64_t hash = 0;
  for (const Operand* tokens : {&outputs.appended->k, &outputs.appended->v})
    hash = HashScales(tokens->scales, HashElements(tokens->values, hash));
  if (std::exchange(adopted_[step], hash) == hash) return;
  ReplaceLastTokens(calls_[step].attention, *outputs.appended);
  answers_.remove_if([step](const Cached& cached) { return cached.step == step; });
}

const std::optional<Case>& Trial::RestatedFor(const Kernel& kernel) {
  if (std::exchange(restated_for_, kernel.id()) != kernel.id()) {
    const Domain& native = kernel.descriptor().domain;
    restated_ = within_.clauses().empty() ? Restate(case_, native) : Restate(case_, native & within_);
  }
  return restated_;
}

std::optional<std::string> Trial::Objection(const Kernel& kernel) {
  if (taken_by_ == kernel.id()) return std::nullopt;
  if (const Clause* clause = kernel.settings().only.Broken(case_)) return "--only " + clause->text;
  if (RestatedFor(kernel)) {
    taken_by_ = kernel.id();
    return std::nullopt;
  }
  // Name a clause that restating could not have met, if there is one.
  const Domain &native = kernel.descriptor().domain, rigid = native.Without({"causal", "window", "layout", "v_in_k"});
  return "it needs " + (rigid.Contains(case_) ? native : rigid).Broken(case_)->text;
}

Call Trial::CallFor(const Step& step, const Kernel& kernel) {
  const auto source = [&](const Case& c) -> const Case& { return step.earlier ? c.before[*step.earlier] : c; };
  if (step.index == 0) earlier_calls_.clear();
  if (step.index == 0 && step.earlier) earlier_calls_ = ExpandSteps(source(case_));
  Call call = RestateCall((step.earlier ? earlier_calls_ : calls())[step.index], source(case_),
                          source(RestatedFor(kernel).value()));
  for (const auto& [name, values] : kernel.settings().params) call.params.emplace(name, values.front());
  return call;
}

std::vector<Relative> Trial::RelativesFor(InvariantId id, const Kernel& kernel) {
  const Call call = CallFor(StepsOf(case_).back(), kernel);
  const Case c = WithParams(RestatedFor(kernel).value(), kernel.settings());
  return kInvariants[id].relatives({c, call, kernel.descriptor().domain});
}

Judgement Trial::Check(size_t step, const Outputs& outputs, const Criteria& criteria, Result* result) {
  Adopt(step, outputs);
  const Expected& expected = Answer(step, criteria);
  const EmptyRows padded_rows = IsPacked(calls()[step].storage.form) ? EmptyRows::kAny : criteria.rules.padded_rows;
  Judgement judgement = Judge(calls()[step].attention, expected, outputs, criteria.rules.empty_rows, padded_rows,
                              criteria.settings.track_only);
  if (result != nullptr) AddJudgement(*result, step, judgement, expected, criteria.settings);
  return judgement;
}

Result Trial::WithGradients(const Result& result, OutputSet gradients, const Criteria& criteria) {
  if (!calls().back().attention.dout || !result.message.empty() || result.outputs.empty()) return result;
  Result again = result;
  for (const Output& output : kGradients)
    if (!gradients[output.id]) again.outputs[0][output.id] = {};
  again.verdict = Verdict::kUndecided;
  again.error = {};
  Check(0, again.outputs[0], criteria, &again);  // A call with a backward pass has one step.
  return again;
}

// An exception on a tentative layout is a refusal if the same call passes without it. If that fails too, its response
// takes the place of this one.
bool Trial::BlamesLayout(const Step& step, Kernel& kernel, const CallOptions& options, Response& response) {
  const bool raised =
      (response.kind == Response::kError || response.kind == Response::kRefused) && !response.lost_device;
  if (!raised || response.damage || step.check != Step::kWithinBudget) return false;
  Case plain = RestatedFor(kernel).value();
  for (const Clause& clause : kernel.descriptor().promised.clauses()) {
    const Field& field = *clause.terms[0].field;
    if (!clause.Holds(plain)) field.set(plain, field.Default(plain));
  }
  if (plain == RestatedFor(kernel)) return false;
  Call call = CallFor(step, kernel);
  plain.storage.capacity = call.storage.capacity;  // A step's own.
  call.storage = plain.storage;
  Response second = kernel.Invoke(call, work_, options);
  Result judged;
  const bool returned = !VerdictByBehavior(second, step.check);
  if (returned) Check(step.index, second.outputs, kernel, &judged);
  if (!returned || IsFailure(judged.verdict)) {
    response = std::move(second);
    return false;
  }
  response.kind = Response::kRefused;
  return true;
}

bool Trial::Queue(Kernel& kernel) {
  // Calls in a sequence must find their tensors at the same addresses, or a cache keyed by those would go untested.
  if (work_ > kMostQueuedWork || !case_.steps.empty() || !case_.before.empty() || !RestatedFor(kernel)) return false;
  return (queued_[kernel.id()] = kernel.Queue(CallFor(StepsOf(case_).front(), kernel), work_)) != nullptr;
}

std::optional<Result> Trial::Run(Kernel& kernel, const CallOptions& options, Invariants invariants) {
  if (!RestatedFor(kernel)) return std::nullopt;
  CheckMemory(case_, kernel.settings().all_rows ? Answered::kAll : Answered::kSample);
  Result result{{.ns = 0}};
  const std::shared_ptr<QueuedCall> queued = std::exchange(queued_[kernel.id()], nullptr);
  for (const Step& step : StepsOf(case_)) {
    Response response =
        queued ? kernel.Invoke(*queued, work_, options) : kernel.Invoke(CallFor(step, kernel), work_, options);
    result.tentative = BlamesLayout(step, kernel, options, response);
    const auto behavior = VerdictByBehavior(response, step.check);
    if (!behavior && step.check == Step::kNothing) continue;
    result.ns += response.ns;
    result.waited = std::max(result.waited, response.waited);
    result.coverage = std::move(response.coverage);
    result.no_room = response.kind == Response::kNoRoom;
    if (behavior && !IsFailure(result.verdict)) {
      result.SetBehavior(*behavior, response);
      result.step = step.earlier ? 0 : step.index;
    }
    if (behavior) break;
    Check(step.index, response.outputs, kernel, &result);
    if (result.FailedGradient()) NoteUnwritten(result, response.outputs[result.worst->output].dtype);
    result.output_hash = HashOutput(calls()[step.index].attention, response.outputs, result.output_hash);
    result.outputs.push_back(std::move(response.outputs));
  }
  if (const size_t judged = result.outputs.size(); judged > 0 && case_.IsQuantized()) {
    result.figures.quantization_error =
        QuantizationError(calls()[judged - 1], Answer(judged - 1, kernel), OracleOptionsOf(kernel));
  }
  if (invariants.any() && result.verdict <= Verdict::kUndecided && !result.outputs.empty())
    RunPairs(*this, kernel, options, invariants, result);
  if (!IsFailure(result.verdict) || !kernel.gpu_memory().IsFull()) return result;
  kernel.SetAside();
  Result unjudged{.no_room = true, .message = NotJudged(Name(result.verdict))};
  unjudged.verdict = Verdict::kRefused;
  return unjudged;
}

void Trial::Confirm(const Criteria& criteria, const Result& result, Mantissa bits) {
  if (!result.worst || !result.message.empty() || criteria.settings.exact) return;
  if (result.step < result.outputs.size()) Adopt(result.step, result.outputs[result.step]);
  const Expected& expected = Answer(result.step, criteria);
  const Attention& attention = calls()[result.step].attention;
  if (result.worst->row < expected.rows.size()) attnfuzz::Audit(attention, expected, result.worst->row, bits);
  if (IsGradient(result.worst->output)) AuditGradient(attention, expected, {result.worst->output, result.worst->index});
}

void Trial::Audit(const Kernel& kernel, Random& random, double& credit) {
  if (answers_.empty() || kernel.settings().exact || credit <= 0) return;
  const Cached& answer = answers_.front();
  if (answer.expected.rows.empty()) return;
  const size_t row = random.Between(0, std::ssize(answer.expected.rows) - 1);
  const Attention& attention = calls()[answer.step].attention;
  const std::optional<GradientElement> element =
      attention.dout ? DrawElement(attention, answer.expected.rows[row], random) : std::nullopt;
  const double work = AuditWork(attention, answer.expected.rows[row]) + (element ? AuditWork(attention, *element) : 0);
  // Spending the credit only now and then lets it grow, so that long rows get their turn.
  if (!answer.expected.rows[row].decided || work > credit || !random.Chance(credit / (credit + 1e10))) return;
  credit -= work;
  attnfuzz::Audit(attention, answer.expected, row);
  if (element) AuditGradient(attention, answer.expected, *element);
}

}  // namespace attnfuzz
