#include "harness/kernel.h"

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/errors.h"
#include "base/json_text.h"
#include "base/machine.h"
#include "harness/interrupt.h"
#include "kernels/wire.h"

namespace attnfuzz {
namespace {

constexpr double kStartSeconds = 600, kCompileSeconds = 600;
constexpr int kMaxKillsWhileLoading = 3;
constexpr double kLeakCheckSeconds = 0.05;
constexpr int64_t kLeakCheckCalls = 128;
constexpr double kSanitizerSlowdown = 10;  // Of time limits and restarts. The limits also follow the kernel's pace.
constexpr size_t kMaxShapes = 1 << 16;
constexpr double kRoomWaits[] = {0, 0.3, 1};  // Seconds before each further try of a call that lacked a GPU's memory.

// Efforts in the unit of Work, of which a core does about 1e10 a second. They are fixed so that a seeded run repeats.
struct Efforts {
  double call, restart, time_limit;
};
constexpr Efforts kNativeEfforts = {3e5, 5e7, 4e10}, kPythonEfforts = {2e6, 2e10, 2e11};
constexpr double kContextEffort = 5e9;  // A fresh CUDA context.
constexpr double kForkEffort = 1e9, kCompileEffort = 2e10, kHangEffort = 2e9;

// How far a worker may grow. There may be one on each core, and the usual limit on descriptors is 1,024.
Holdings LeakLimits() {
  const auto share = static_cast<int64_t>(UsableMemory().bytes / (2 * UsableCores()));
  return {.bytes = std::clamp(share, int64_t{1} << 29, int64_t{1} << 31), .descriptors = 256, .tasks = 256};
}

Response NoWorker() { return {Response::kNoRoom, NotCalled("a worker")}; }

json StartRequest(const Settings& settings, const Target& target, const std::string& known, bool sanitized) {
  json request = {{"target", target.target},     {"name", target.name},
                  {"threads", settings.threads}, {"layout", settings.layout},
                  {"params", json::object()},    {"device", settings.device.empty() ? target.device : settings.device}};
  for (const auto& [name, values] : settings.params) request["params"][name] = json::parse(values.front());
  // A fork would leave the sanitizer's care, so none is asked for.
  request[sanitized ? "sanitize" : "harness"] = sanitized ? json(true) : json(getpid());
  if (settings.backward) request["backward"] = *settings.backward;
  if (!known.empty()) request["known"] = json::parse(known);
  return request;
}

Launch Sanitized(Launch launch, const Sanitizer& sanitizer) {
  launch.arguments.insert(launch.arguments.begin(), sanitizer.command.begin(), sanitizer.command.end());
  launch.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1";  // Or an overrun would stay inside PyTorch's pool.
  return launch;
}

// What a compiler may specialize on: everything but the values.
uint64_t ShapeHash(const Frame& frame) {
  uint64_t hash = 0;
  for (const auto& [name, value] : OptionsOf(frame.call()))
    hash = HashBytes(&value, sizeof value, HashBytes(name, std::strlen(name), hash));
  for (const Slot& slot : frame.slots()) {
    hash = HashBytes(&slot.tensor.shape, sizeof slot.tensor.shape, hash + static_cast<uint64_t>(slot.tensor.dtype));
    hash = HashBytes(&slot.tensor.strides, sizeof slot.tensor.strides, hash + slot.offset);
  }
  for (const auto& [name, value] : frame.call().params) hash = HashBytes(value.data(), value.size(), hash);
  return hash;
}

}  // namespace

Kernel::Kernel(Settings settings) : settings_(std::move(settings)), target_(FindTarget(settings_)) {
  try {
    Start();
    descriptor_ = ParseDescriptor(json::parse(known_));
    if (settings_.sanitizer) {
      if (!descriptor_.OnGpu())
        throw InputError("--sanitize checks CUDA kernels, but the device is {}", descriptor_.device);
      EndWorker();
      template_.reset();
      Start();
    }
  } catch (const InputError& error) {
    const std::string_view what = error.what();
    throw InputError(what.starts_with(name()) ? std::string(what) : fmt::format("{}: {}", name(), what));
  }
  rules_ = {descriptor_.rules.allow | settings_.allow, settings_.empty_rows.value_or(descriptor_.rules.empty_rows),
            settings_.padded_rows.value_or(descriptor_.rules.padded_rows)};
}

void Kernel::Start(int kills) {
  // The first worker runs bare, since the wrong guesses of a probe do not belong in the sanitizer's report.
  const bool sanitized = settings_.sanitizer && descriptor_.OnGpu();
  std::optional<double> probe_start;
  const std::string request = DumpJson(StartRequest(settings_, target_, known_, sanitized));
  worker_ = template_ != nullptr ? template_->Fork(request) : nullptr;
  if (worker_ == nullptr) {
    template_.reset();
    const Launch launch = WorkerLaunch(target_.python, settings_, request);
    worker_ = std::make_unique<Worker>(sanitized ? Sanitized(launch, settings_.sanitizer) : launch, &arena_, sanitized);
  }
  overhead_ += RestartOverhead(false);
  shapes_.clear();
  calls_ = 0;
  settled_.reset();
  for (std::string guess;;) {
    const double probe_limit = settings_.timeout ? TimeLimit(0, true, Patience::kLong) : 120;
    const Worker::Received received = worker_->Receive(guess.empty() ? kStartSeconds : probe_limit);
    if (received.WasKilled() && kills < kMaxKillsWhileLoading) return Start(kills + 1);
    if (!received.message && guess.empty()) throw InputError("its worker {} while loading", worker_->Failure(received));
    if (!received.message) {  // The kernel took the probe down. The search will find out why.
      known_ = guess;
      return Start();
    }
    const json hello = json::parse(*received.message);
    if (hello.contains("error")) throw InputError(hello["error"].get<std::string>());
    if (hello.contains("forks")) {
      template_ = std::move(worker_);
      return Start(kills);
    }
    if (hello.contains("parse")) {
      worker_->Send(json(Domain::Equalities(hello["parse"].get<std::string>())).dump());
      continue;
    }
    if (hello.contains("probing")) {
      guess = hello["probing"].dump();
      probe_start = probe_start.value_or(Now());
      calls_ = 1;  // The probe's calls may have left state behind.
      continue;
    }
    if (known_.empty()) known_ = *received.message;
    gpu_memory_ = {hello.value("free_bytes", int64_t{0}), hello.value("total_bytes", int64_t{0})};
    if (probe_start) probe_seconds_ = Now() - *probe_start;
    return;
  }
}

// A GPU that has no room for another context may have some later.
bool Kernel::StartIfRoom() {
  try {
    if (worker_ == nullptr) Start();
    return true;
  } catch (const InputError& error) {
    if (descriptor_.device == "cpu" || !SaysOutOfMemory(error.what())) throw;
    EndWorker();
    gpu_memory_.free = 0;
    return false;
  }
}

void Kernel::EndWorker() {
  worker_.reset();
  queue_.Clear();
}

void Kernel::SetAside() {
  ++unjudged_;
  Drain();
  EndWorker();  // Its own leaks may have filled the GPU.
}

void Kernel::Restart() {
  Drain();
  if (!IsFresh()) EndWorker();
}

double Kernel::CallOverhead() const { return (target_.python ? kPythonEfforts : kNativeEfforts).call; }

double Kernel::CompileOverhead() const { return compiles() ? kCompileEffort : 0; }

double Kernel::RestartOverhead(bool after_hang) const {
  const Efforts& efforts = target_.python ? kPythonEfforts : kNativeEfforts;
  const double context = !descriptor_.OnGpu() ? 0 : kContextEffort * (settings_.sanitizer ? kSanitizerSlowdown : 1);
  return (template_ != nullptr ? kForkEffort : efforts.restart) + context + (after_hang ? efforts.time_limit : 0);
}

double Kernel::TimeLimit(double work, bool new_shape, Patience patience) const {
  // A slow kernel on a large case is no hang: allow many times what its pace so far predicts.
  const double pace = total_work_ > 0 ? total_seconds_ / total_work_ : 1e-9;
  const double size = 20 * (work + CallOverhead()) * std::max(pace, 1e-10);
  const double base = settings_.timeout.value_or(target_.python ? 5 : 2);
  const double compile = !new_shape ? 0 : descriptor_.compiles ? kCompileSeconds : 10 * slowest_first_seconds_;
  if (patience == Patience::kShort)
    return std::min(base, target_.python || descriptor_.OnGpu() ? 1 : 0.1) + size + compile;
  const double usual = base + size + compile + (new_shape ? 2 * base + 5 * probe_seconds_ : 0);
  return patience == Patience::kLong ? 2 * usual + 8 * size : usual;
}

Response Kernel::Exchange(Attempt attempt) {
  attempt.fresh = IsFresh();
  attempt.frame.Write(arena_.Reserve(attempt.frame.bytes()));
  worker_->Send(EncodeRequest(attempt.frame, protocol::Action::kRun, attempt.repeats));
  overhead_ += CallOverhead();
  ++calls_;
  return Interpret(attempt, worker_->Receive(attempt.limit, attempt.cutoff));
}

Response Kernel::Interpret(Attempt attempt, const Worker::Received& received) {
  if (received.is_cut_off) {
    EndWorker();
    throw CutOff();
  }
  Frame& frame = attempt.frame;
  const bool fresh = attempt.fresh;
  const auto in_fresh_worker = [&] {
    EndWorker();
    if (!StartIfRoom()) return NoWorker();
    // It has yet to compile this shape.
    attempt.limit = std::max(attempt.limit, TimeLimit(0, target_.python, Patience::kUsual));
    attempt.after_kill = received.WasKilled();
    return Exchange(attempt);
  };
  if (received.WasKilled() && !attempt.after_kill) return in_fresh_worker();
  std::string_view rest = received.message ? std::string_view(*received.message) : "";
  protocol::Reply reply{};
  if (!TakeBytes(rest, reply) || reply.coverage_count < 0 || reply.coverage_count > std::ssize(rest) / 4) {
    const bool hung = !received.message && !received.wait_status;
    Response response{hung ? Response::kHang : Response::kCrash,
                      received.message ? "broke its worker" : worker_->Failure(received)};
    response.ns = static_cast<int64_t>(received.seconds * 1e9);
    response.waited = received.seconds;
    if (received.wait_status && WIFSIGNALED(*received.wait_status)) response.signal = WTERMSIG(*received.wait_status);
    overhead_ += hung ? kHangEffort : 0;
    EndWorker();
    return response;
  }

  Response response{
      .ns = reply.ns, .waited = received.seconds, .coverage = std::vector<uint32_t>(reply.coverage_count)};
  for (uint32_t& hit : response.coverage) TakeBytes(rest, hit);
  if (reply.device_error != protocol::DeviceError::kNone) {
    EndWorker();
    if (reply.device_error == protocol::DeviceError::kFault) return {Response::kCrash, fmt::format("died of {}", rest)};
    if (reply.device_error == protocol::DeviceError::kNoRoom)
      return {Response::kNoRoom, NotCalled("the case's tensors")};
    if (fresh) throw InputError("cannot copy a case to the GPU for {}: {}", name(), rest);
    return in_fresh_worker();
  }
  if (reply.free_bytes >= 0) gpu_memory_.free = reply.free_bytes;
  if (reply.status != ATTNFUZZ_OK && reply.status != ATTNFUZZ_REFUSED && !fresh && HasLeaked())
    return in_fresh_worker();
  if (reply.status == ATTNFUZZ_OK) {
    response.outputs = frame.Read(reply.written);
  } else {
    response.kind = reply.status == ATTNFUZZ_REFUSED ? Response::kRefused : Response::kError;
    response.message = rest.empty() ? fmt::format("status {}", reply.status) : std::string(rest);
  }
  response.damage = frame.FindDamage(reply.status == ATTNFUZZ_OK ? &response.outputs : nullptr);
  response.lost_device = reply.needs_restart != 0;
  const bool is_among_others = response.damage && !response.damage->is_unwritten && !queue_.empty();
  // The damage may be the work of a later call, which wrote on until it crashed.
  if (is_among_others && !queue_.AllReturn(*worker_, attempt.cutoff)) return in_fresh_worker();
  // A kernel that writes where it must not may have reached the frames of the calls after it.
  if (response.lost_device || is_among_others) EndWorker();
  return response;
}

// A worker that has lost its context cannot tell, but the next one can.
bool Kernel::IsGpuFullAfter(const Response& response) {
  if ((response.kind != Response::kError && response.kind != Response::kCrash) || settings_.sanitizer) return false;
  return !StartIfRoom() || gpu_memory_.IsFull();
}

// The memory may be held by what earlier calls leaked, which a fresh worker wins back, or for a moment by another job.
Response Kernel::ExchangeWithRoom(Frame& frame, const CallOptions& options, const std::function<double()>& limit,
                                  std::optional<Response> first) {
  for (size_t tries = 0;; ++tries) {
    if (!first) Drain(options.cutoff);
    Response response = first           ? *std::exchange(first, std::nullopt)
                        : StartIfRoom() ? Exchange({frame, options.repeats, limit(), options.cutoff})
                                        : NoWorker();
    if (descriptor_.device == "cpu" || response.kind == Response::kReturned || response.damage) return response;
    const bool says_so = response.kind == Response::kNoRoom || SaysOutOfMemory(response.message);
    if (!says_so && !IsGpuFullAfter(response)) return response;
    const bool is_roomy = 2 * gpu_memory_.free > gpu_memory_.total;  // Then waiting is of no use.
    if (tries == std::size(kRoomWaits) || (tries > 0 && is_roomy)) {
      unjudged_ += !says_so || settings_.strict;
      if (response.kind == Response::kNoRoom) return response;
      return {Response::kNoRoom, NotJudged(response.message)};
    }
    Restart();
    std::this_thread::sleep_for(std::chrono::duration<double>(kRoomWaits[tries]));
  }
}

bool Kernel::HasLeaked() {
  static const Holdings kLimits = LeakLimits();
  const Holdings held = worker_->Held();
  if (!settled_) settled_ = held;
  // A library may start a pool of threads at any call.
  const int64_t pools = 4 * std::max<int64_t>(settings_.threads, sysconf(_SC_NPROCESSORS_ONLN));
  return held.bytes > settled_->bytes + kLimits.bytes ||
         held.descriptors > settled_->descriptors + kLimits.descriptors ||
         held.tasks > settled_->tasks + kLimits.tasks + pools;
}

void Kernel::CheckForLeak() {
  if (IsFresh() || (settled_ && calls_ < next_leak_call_ && Now() < next_leak_check_)) return;
  next_leak_check_ = Now() + kLeakCheckSeconds;
  next_leak_call_ = calls_ + kLeakCheckCalls;
  if (HasLeaked()) Restart();
}

// CUDA loads, and may compile, each function at its first launch.
bool Kernel::IsNewShape(const Frame& frame) {
  if (shapes_.size() >= kMaxShapes) shapes_.clear();
  return (target_.python || descriptor_.OnGpu()) && shapes_.insert(ShapeHash(frame)).second;
}

std::shared_ptr<QueuedCall> Kernel::Queue(const Call& call, double work) {
  if (IsFresh() || settings_.sanitizer || gpu_memory_.IsFull()) return nullptr;
  auto queued = std::make_shared<QueuedCall>(call);
  if (!queue_.Add(queued, arena_, *worker_)) return nullptr;
  ++calls_;
  queued->new_shape = IsNewShape(queued->frame);
  queued->limit = TimeLimit(work, queued->new_shape, Patience::kUsual);
  return queued;
}

void Kernel::SetSpareCore(bool has_one) { overlaps_ = has_one || descriptor_.OnGpu(); }

void Kernel::Proceed() {
  if (overlaps_ && worker_ != nullptr) worker_->Flush();
}

void Kernel::Collect(double cutoff) {
  const std::shared_ptr<QueuedCall> first = queue_.Take(*worker_, !overlaps_, cutoff);
  first->response =
      Interpret({.frame = first->frame, .limit = first->limit, .cutoff = cutoff}, first->received.value());
  // By its turn a fresh worker may have room, and a failure for want of it would look like the kernel's own.
  if (gpu_memory_.IsFull()) first->response.reset();
}

void Kernel::Drain(double cutoff) {
  while (!queue_.empty()) Collect(cutoff);
}

Response Kernel::Invoke(const Call& call, double work, const CallOptions& options) {
  Frame frame(call);
  return Complete(frame, work * options.repeats, options, nullptr);
}

Response Kernel::Invoke(QueuedCall& queued, double work, const CallOptions& options) {
  while (queue_.Has(queued)) Collect(options.cutoff);
  if (queued.response) overhead_ += CallOverhead();
  return Complete(queued.frame, work, options, queued.response ? &queued : nullptr);
}

Response Kernel::Complete(Frame& frame, double work, const CallOptions& options, QueuedCall* queued) {
  CheckForLeak();
  bool new_shape = queued != nullptr && queued->new_shape;
  const auto limit = [&] {
    new_shape = IsNewShape(frame);
    return (settings_.sanitizer ? kSanitizerSlowdown : 1) * TimeLimit(work, new_shape, options.patience);
  };
  Response response =
      ExchangeWithRoom(frame, options, limit, queued != nullptr ? std::exchange(queued->response, {}) : std::nullopt);
  if (response.kind != Response::kReturned) return response;
  const double seconds = 1e-9 * static_cast<double>(response.ns);
  if (new_shape) overhead_ += CompileOverhead();
  // A first call that may have compiled is timed again. Its output stands: a fault may show on that call only.
  const double usual = total_work_ > 0 ? 3 * (work + CallOverhead()) * total_seconds_ / total_work_ : 0;
  if (new_shape && worker_ != nullptr && !settings_.sanitizer &&
      (compiles() || calls_ == 1 || seconds > 0.02 + std::max(2e-9 * work, usual))) {
    slowest_first_seconds_ = std::max(slowest_first_seconds_, seconds);
    Response again = ExchangeWithRoom(frame, options, [&] { return TimeLimit(work, true, options.patience); });
    if (again.kind == Response::kError || again.kind == Response::kCrash || again.kind == Response::kHang) return again;
    if (again.kind == Response::kReturned) response.ns = again.ns;
    if (seconds > 0.2 && seconds > 5e-9 * static_cast<double>(again.ns)) ++slow_first_calls_;
  } else if (new_shape && slow_first_calls_ > 0 && !compiles()) {
    --slow_first_calls_;  // A few stalls among many quick shapes are no pattern.
  }
  total_seconds_ += 1e-9 * static_cast<double>(response.ns);
  total_work_ += work + CallOverhead();
  return response;
}

Response Kernel::InvokeFresh(const Call& call, double work, const CallOptions& options) {
  Drain(options.cutoff);
  auto present = std::tuple(std::move(worker_), std::exchange(shapes_, {}), calls_, settled_);
  Response response = Invoke(call, work, options);
  std::tie(worker_, shapes_, calls_, settled_) = std::move(present);
  return response;
}

std::string Kernel::Source(const Call& call) {
  Drain();
  if (worker_ == nullptr) Start();
  Frame frame(call);
  frame.Write(arena_.Reserve(frame.bytes()));
  worker_->Send(EncodeRequest(frame, protocol::Action::kSource));
  const Worker::Received received = worker_->Receive(kStartSeconds);
  std::string_view rest = received.message ? std::string_view(*received.message) : "";
  protocol::Reply reply{};
  if (!TakeBytes(rest, reply)) throw InternalError("the worker of {} {}", name(), worker_->Failure(received));
  if (reply.status != ATTNFUZZ_OK) throw InputError("{}: {}", name(), rest);
  return std::string(rest);
}

}  // namespace attnfuzz
