#include "kernels/common/direct_run.h"

#include <sys/mman.h>

#include <cmath>
#include <memory>

#include "base/errors.h"
#include "base/random.h"
#include "cases/encodings/append.h"
#include "cases/recipe/fields.h"
#include "cases/values/expand.h"
#include "kernels/plugin.h"
#include "kernels/wire.h"

namespace attnfuzz::kernel {
namespace {

DirectRun TryCall(const attnfuzz_kernel& kernel, const Call& call) {
  Frame frame(call);
  void* memory =
      mmap(nullptr, frame.bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw InternalError("cannot map the arena");
  const std::shared_ptr<std::byte> arena(static_cast<std::byte*>(memory), [&](void* at) { munmap(at, frame.bytes()); });
  frame.Write(arena.get());
  const std::string message = EncodeRequest(frame);
  DecodedRequest request(message);

  const int32_t status = RunKernel(kernel, request.Bind(arena.get()));
  const bool invalid = call.storage.invalid != Invalid::kNone;
  if (status == ATTNFUZZ_ERROR) return {Verdict::kError, 0, std::string(request.message())};
  if (status == ATTNFUZZ_REFUSED) {
    if (const auto damage = frame.FindDamage(nullptr)) return {Verdict::kMemory, 0, damage->text};
    return {invalid ? Verdict::kPass : Verdict::kRefused, 0, std::string(request.message())};
  }
  if (invalid) return {Verdict::kAcceptedInvalid};
  const Outputs output = frame.Read(OutputsOf(kernel));
  if (const auto damage = frame.FindDamage(&output)) return {Verdict::kMemory, 0, damage->text};
  Attention attention = call.attention;
  if (output.appended) ReplaceLastTokens(attention, *output.appended);
  const Expected expected = Expect(attention, ParseAllowances(kernel.allow != nullptr ? kernel.allow : ""));
  const Judgement judgement = Judge(attention, expected, output, EmptyRows::kZero);
  return {judgement.verdict, judgement.figures.ratio, judgement.worst ? kOutputs[judgement.worst->output].name : ""};
}

void DrawSizes(Case& c, Random& random) {
  const auto length = [&](int64_t longest) {
    return random.Chance(0.3) ? 16 * random.LogUpTo(longest / 16) + random.Between(-1, 1) : random.LogUpTo(longest);
  };
  c.batch = random.LogUpTo(3);
  c.kv_heads = random.LogUpTo(3);
  c.q_heads = c.kv_heads * random.LogUpTo(5);
  c.q_len = length(200);
  c.kv_len = length(4000);
  c.head_dim = length(160);
  if (random.Chance(0.3)) c.v_dim = length(160);
  if (random.Chance(0.1)) *random.OneOf({&c.batch, &c.q_heads, &c.q_len, &c.kv_len, &c.head_dim, &c.v_dim}) = 0;
  if (random.Chance(0.5)) c.q_lens = {random.Between(0, c.q_len), c.q_len, random.Between(0, c.q_len)};
  if (random.Chance(0.5)) c.kv_lens = {random.Between(0, c.kv_len), random.Between(0, c.kv_len), c.kv_len};
  if (random.Chance(0.2)) c.options.window_left = random.LogUpTo(c.kv_len) - 1;
  if (random.Chance(0.2)) c.options.window_right = random.LogUpTo(c.kv_len) - 1;
  if (random.Chance(0.2)) c.steps = {random.LogUpTo(8), 1};
  c.storage.capacity = c.kv_len + random.Between(0, 40);
  c.storage.page_size = random.LogUpTo(128);
  c.block_q = random.LogUpTo(128);
  c.block_k = random.LogUpTo(128);
  c.sparsity = random.Unit();
  c.mask_size = random.LogUpTo(c.kv_len);
  c.needle = random.Between(0, c.kv_len);
}

bool IsServingOption(const Field& field) {
  return field.name == "alibi" || field.name == "sinks" || field.name == "indices" || field.name == "v_in_k" ||
         field.name == "kv_dtype" || field.name == "q_dtype";
}

Case Draw(Random& random, bool serving) {
  Case c{.seed = random.Between(0, 999)};
  DrawSizes(c, random);
  for (const Field& field : Fields()) {
    const bool choice = !field.words.empty() || field.name.ends_with("_offset");
    if (!serving && IsServingOption(field)) continue;
    if (!choice || field.Is(Field::kDerived) || field.name == "invalid" || field.name == "backward") continue;
    const bool rare = field.name == "nan_q" || IsServingOption(field) || field.name.ends_with("_strides") ||
                      field.name.ends_with("_offset");
    if (random.Chance(rare ? 0.2 : 0.9)) field.set(c, static_cast<double>(random.Between(0, std::lround(field.max))));
  }
  const float scale = std::exp2(static_cast<float>(32 * random.Unit() - 16));
  if (random.Chance(0.4)) c.options.scale = random.OneOf({0.0F, -0.5F, 0.3F, 1.0F, scale, -scale});
  if (random.Chance(0.4)) c.score_gain = random.Between(-16, random.OneOf({4, 12, 40}));
  if (random.Chance(0.3)) c.value_gain = random.Between(-40, 30);
  if (serving) {
    c.top_k = random.LogUpTo(2 * c.kv_len);
    if (random.Chance(0.2)) c.options.chunk = random.LogUpTo(c.kv_len);
    if (random.Chance(0.2)) c.options.softcap = random.OneOf({0.01F, 0.5F, 7.3F, 50.0F});
  } else if (IsPacked(c.storage.form)) {
    c.mask = MaskKind::kNone;
  }
  Normalize(c);
  if (random.Chance(0.05)) Steer(c, GetField("invalid"), static_cast<double>(random.Between(1, 3)));
  Normalize(c);
  return c;
}

}  // namespace

DirectRun Try(const attnfuzz_kernel& kernel, const Case& c) {
  for (const Case& earlier : c.before) Try(kernel, earlier);
  DirectRun run;
  for (const Call& call : ExpandSteps(c)) {
    run = TryCall(kernel, call);
    if (IsFailure(run.verdict)) break;
  }
  return run;
}

Case DrawTrainingCase(uint64_t seed, double max_work) {
  for (Random random(seed);;) {
    Case c = Draw(random, random.Chance(0.5));
    Steer(c, GetField("backward"), 1);
    c.dout = static_cast<Dout>(random.Between(0, static_cast<int64_t>(Dout::kOneHot)));
    if (random.Chance(0.3)) c.dout_gain = random.Between(-40, 30);
    c.storage.dout.strides = static_cast<Strides>(random.Between(0, static_cast<int64_t>(Strides::kInner)));
    c.storage.dout_expand = random.Chance(0.5);
    Normalize(c);
    if (Work(c) <= max_work) return c;
  }
}

Case DrawCase(uint64_t seed, double max_work, bool serving) {
  for (Random random(seed);;) {
    if (Case c = Draw(random, serving); Work(c) <= max_work) return c;
  }
}

}  // namespace attnfuzz::kernel
