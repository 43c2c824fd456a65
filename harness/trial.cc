#include "harness/trial.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "cases/recipe/footprint.h"
#include "cases/recipe/restate.h"
#include "cases/values/expand.h"
#include "harness/answer.h"

namespace attnfuzz {
namespace {

// Among fewer elements, chance decides the RMS error.
constexpr int64_t kMinRmsElements = 256;

bool ExceedsMaxRms(const Judgement& judgement, const Expected& expected, const Settings& settings) {
  return settings.max_rms && judgement.figures.rms > *settings.max_rms &&
         std::ranges::count(expected.rows, true, &ExpectedRow::decided) * expected.v_dim >= kMinRmsElements;
}

Verdict VerdictOf(Response::Kind kind) {
  switch (kind) {
    case Response::kRefused: return Verdict::kRefused;
    case Response::kCrash: return Verdict::kCrash;
    case Response::kHang: return Verdict::kHang;
    default: return Verdict::kError;
  }
}

}  // namespace

std::optional<std::pair<Verdict, std::string>> VerdictByBehavior(const Response& response, bool invalid) {
  if (response.kind == Response::kNoRoom) return std::pair(Verdict::kRefused, response.message);
  const bool returned = response.kind == Response::kReturned;
  const bool declined = response.kind == Response::kRefused || (invalid && response.kind == Response::kError);
  if (!returned && !declined) return std::pair(VerdictOf(response.kind), response.message);
  if (returned && invalid) return std::pair(Verdict::kAcceptedInvalid, "returned from an invalid call");
  if (response.damage) return std::pair(Verdict::kMemory, *response.damage);
  if (declined) return std::pair(invalid ? Verdict::kPass : Verdict::kRefused, response.message);
  return std::nullopt;
}

uint64_t HashOutput(const Attention& attention, const Output& output, uint64_t hash) {
  for (const Tensor& tensor : {output.out, output.lse}) {
    if (attention.q_lens.empty() || !tensor) {
      hash = HashElements(tensor, hash);
      continue;
    }
    for (int64_t b = 0; b < attention.batch(); ++b)
      hash = HashElements(tensor.Slice(0, b, 1).Slice(2, 0, attention.QLen(b)), hash);
  }
  return hash;
}

std::string Result::Detail() const {
  if (!message.empty() || !worst) return message;
  const auto& [b, h, i, d] = worst->index;
  if (worst->whole_row) {
    return fmt::format("out[{},{},{},:] is off by {:.3g}, exact length {:.3g}, row budget {:.2g}", b, h, i, worst->got,
                       worst->want, worst->budget);
  }
  const std::string element =
      worst->in_lse ? fmt::format("lse[{},{},{}]", b, h, i) : fmt::format("out[{},{},{},{}]", b, h, i, d);
  if (verdict == Verdict::kEmptyRow) return fmt::format("{} = {:.4g} in a row that sees no key", element, worst->got);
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

std::optional<std::string> Objection(const Kernel& kernel, const Case& c) {
  if (const Clause* clause = kernel.settings().only.Broken(c)) return "--only " + clause->text;
  const Domain& native = kernel.descriptor().domain;
  if (Restate(c, native)) return std::nullopt;
  // Name a clause that restating could not have met, if there is one.
  const Domain rigid = native.Without({"causal", "window", "layout"});
  return "it needs " + (rigid.Contains(c) ? native : rigid).Broken(c)->text;
}

bool IsPastMaxRms(Verdict verdict, std::string_view detail) {
  return verdict == Verdict::kInaccurate && detail.starts_with("rms ");
}

void Result::Add(size_t call, const Judgement& judgement, const Expected& expected, const Settings& settings) {
  const bool tracked = settings.track_only && attnfuzz::IsBeyondBudget(judgement.verdict);
  const Verdict judged = tracked ? Verdict::kPass : judgement.verdict;
  sampled |= expected.sampled;
  max_score = std::max(max_score, expected.max_score);
  if (!tracked) error.Raise(judgement.error);
  if (IsFailure(verdict)) return;

  const bool past_rms = judged == Verdict::kPass && ExceedsMaxRms(judgement, expected, settings);
  const double row_ratio = std::max(figures.row_ratio, judgement.figures.row_ratio);
  if (call == 0 || IsFailure(judged) || past_rms || judgement.figures.ratio > figures.ratio) {
    figures = judgement.figures, worst = judgement.worst, step = call;
  }
  figures.row_ratio = row_ratio;
  if (judged != Verdict::kUndecided) verdict = judged;
  if (!past_rms) return;
  verdict = Verdict::kInaccurate, error = {figures.rms, figures.rms};
  message = fmt::format("rms {:.4g}, over --max-rms {}", figures.rms, *settings.max_rms);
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

const Expected& Trial::Answer(size_t step, Allowances allow, const Kernel& kernel) {
  const Settings& settings = kernel.settings();
  for (const Cached& cached : answers_) {
    const bool same_options = cached.exact == settings.exact && cached.all_rows == settings.all_rows;
    if (cached.step == step && cached.expected.allow == allow && same_options) return cached.expected;
  }
  answers_.push_back({step, settings.exact, settings.all_rows, ExpectFor(kernel, calls()[step].attention, allow)});
  return answers_.back().expected;
}

void Trial::JudgeStep(const Kernel& kernel, size_t step, Response& response, Result& result) {
  const Attention& attention = calls()[step].attention;
  const Expected& expected = Answer(step, kernel.rules().allow, kernel);
  result.Add(step, Judge(attention, expected, response.output, kernel.rules().empty_rows), expected, kernel.settings());
  result.output_hash = HashOutput(attention, response.output, result.output_hash);
  result.outputs.push_back(std::move(response.output));
}

std::optional<Result> Trial::Run(Kernel& kernel, const CallOptions& options) {
  const std::optional<Case> restated = Restate(case_, kernel.descriptor().domain);
  if (!restated) return std::nullopt;
  CheckMemory(case_, kernel.settings().all_rows ? Answered::kAll : Answered::kSample);
  const auto invoke = [&](const Call& call, const Case& c, const Case& as) {
    const auto& params = kernel.settings().params;
    if (c == as && params.empty() && c.params.empty()) return kernel.Invoke(call, work_, options);
    Call sent = RestateCall(call, c, as);
    for (const auto& [name, values] : params) sent.params.emplace(name, values.front());
    return kernel.Invoke(sent, work_, options);
  };

  Result result;
  for (size_t n = 0; n < case_.before.size(); ++n) {
    for (const Call& call : ExpandSteps(case_.before[n])) {
      const Response response = invoke(call, case_.before[n], restated->before[n]);
      if (response.kind != Response::kCrash && response.kind != Response::kHang) continue;
      return Result{.verdict = VerdictOf(response.kind),
                    .ns = response.ns,
                    .message = response.message,
                    .waited = response.waited};
    }
  }
  for (size_t step = 0; step < calls().size(); ++step) {
    Response response = invoke(calls()[step], case_, *restated);
    result.ns += response.ns, result.waited = std::max(result.waited, response.waited);
    result.coverage = std::move(response.coverage);
    if (auto behavior = VerdictByBehavior(response, case_.storage.invalid != Invalid::kNone)) {
      if (!IsFailure(result.verdict))
        std::tie(result.verdict, result.message, result.step) = std::tuple_cat(*behavior, std::tuple(step));
      result.no_room = response.kind == Response::kNoRoom;
      break;
    }
    JudgeStep(kernel, step, response, result);
  }
  if (!IsFailure(result.verdict) || !kernel.gpu_memory().IsFull()) return result;
  kernel.SetAside();
  return Result{.verdict = Verdict::kRefused, .no_room = true, .message = NotJudged(Name(result.verdict))};
}

void Trial::Confirm(const Kernel& kernel, const Result& result) {
  if (!result.worst || !result.message.empty() || kernel.settings().exact) return;
  const Expected& expected = Answer(result.step, kernel.rules().allow, kernel);
  if (result.worst->row < expected.rows.size())
    attnfuzz::Audit(calls()[result.step].attention, expected, result.worst->row);
}

void Trial::Audit(const Kernel& kernel, Random& random, double& credit) {
  if (answers_.empty() || kernel.settings().exact || credit <= 0) return;
  const Cached& answer = answers_.front();
  if (answer.expected.rows.empty()) return;
  const size_t row = random.Between(0, std::ssize(answer.expected.rows) - 1);
  const Attention& attention = calls()[answer.step].attention;
  const double work = AuditWork(attention, answer.expected.rows[row]);
  // Spending the credit only now and then lets it grow, so that long rows get their turn.
  if (!answer.expected.rows[row].decided || work > credit || !random.Chance(credit / (credit + 1e10))) return;
  credit -= work;
  attnfuzz::Audit(attention, answer.expected, row);
}

}  // namespace attnfuzz
