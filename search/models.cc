#include "search/models.h"

#include <algorithm>

#include "search/draws.h"

namespace attnfuzz {
namespace {

enum class Phase { kLongContext, kDecoding, kChunk, kPrefill };

// The first passes the most thresholds at once: of the keys, the batch and the rows to a key head.
constexpr Phase kPhases[] = {Phase::kLongContext, Phase::kDecoding, Phase::kChunk, Phase::kPrefill};
constexpr double kSmallWork = 6e7;
constexpr int64_t kLeastKeys = 512, kLeastHeads = 16, kLongKeys = 16384, kLeastTrainingQueries = 16;

// From `least` to twice that.
int64_t Around(int64_t least, Random& random) { return least + Length(random, least) - 1; }

// As tensor parallelism does: it splits the key heads, and then the groups.
void Shard(Case& c, double max_work, int64_t least_heads) {
  while (Work(c) > max_work) {
    const int64_t group = c.q_heads / c.kv_heads, kv_heads = (c.kv_heads + 1) / 2;
    const int64_t q_heads = c.kv_heads > 1 ? kv_heads * group : group / 2;
    if (q_heads < least_heads) return;
    std::tie(c.q_heads, c.kv_heads) = std::pair(q_heads, kv_heads);
  }
}

void DrawLengths(Case& c, Phase phase, Random& random) {
  const int64_t group = c.q_heads / c.kv_heads;
  switch (phase) {
    case Phase::kLongContext:  // A few queries each, as speculative decoding has. They fill more than a tile of 32
                               // rows.
      c.batch = 2;
      c.q_len = (random.Between(32, 48) / group + 1) | 1;
      c.kv_len = kLongKeys + Length(random, kLongKeys / 4);
      break;
    case Phase::kDecoding:
      c.batch = random.OneOf<int64_t>({2, 8, 8, 33, 64});
      c.kv_len = Around(c.batch == 2 ? 65536 : c.batch == 8 ? 4096 : 1024, random);
      break;
    case Phase::kChunk:
      c.batch = random.Between(1, 2);
      c.q_len = Around(64, random);
      c.kv_len = Around(2048, random);
      break;
    case Phase::kPrefill: c.q_len = c.kv_len = Around(1024, random);
  }
}

// Gives it a form that holds these lengths, with that form's options, and values.
std::optional<Case> Served(Case c, const Generator& generator, Random& random) {
  do c.storage.form = generator.DrawForm(random);
  while (c.storage.form == Form::kDecode && c.q_len > 1 && random.Chance(0.9));
  const int64_t batch = c.batch;
  DrawFormOptions(c, random);
  c.batch = batch;
  c.steps.clear();
  c.storage.capacity = std::min(c.storage.capacity, c.kv_len + 256);
  c.storage.layout = random.OneOf({Layout::kBHSD, Layout::kBSHD});
  if (c.storage.page_order == PageOrder::kFar) c.storage.page_order = PageOrder::kShuffled;
  c.options.causal = c.q_len == c.kv_len && random.Chance(0.5) ? Causal::kTopLeft : Causal::kBottomRight;
  // Any other rule would hide nearly all the keys.
  if (!generator.domain().Allows(GetField("causal"), static_cast<double>(c.options.causal)) && c.q_len != c.kv_len)
    c.options.causal = Causal::kNone;
  if (c.q_len >= kLeastTrainingQueries) {
    const double forward_work = Work(c);
    generator.DrawPass(c, random);
    Shard(c, 2 * forward_work, 1);
  }
  generator.DrawEncoding(c, random, 0.25);
  if (!generator.domain().Project(c, random)) return std::nullopt;
  DrawRevealingValues(c, random);
  return generator.Complete(std::move(c), random);
}

}  // namespace

Models::Models(const std::vector<Case>& suite, size_t job, size_t jobs) : turn_(job), jobs_(jobs) {
  for (const Case& c : suite) {
    Case model{.dtype = c.dtype,
               .q_heads = c.q_heads,
               .kv_heads = c.kv_heads,
               .head_dim = c.head_dim,
               .options = c.options,
               .v_dim = c.v_dim,
               .indices = c.indices,
               .top_k = c.top_k,
               .alibi = c.alibi,
               .sinks = c.sinks,
               .storage = {.v_in_k = c.storage.v_in_k}};
    model.options.causal = Causal::kNone;
    if (std::ranges::count(models_, model) == 0) models_.push_back(model);
    head_sizes_.insert(model.head_dim);
  }
}

std::optional<Case> Models::DrawSmall(const Generator& generator, Random& random) const {
  Case c = random.Among(models_);
  c.kv_len = Around(kLeastKeys, random);
  Shard(c, kSmallWork, kLeastHeads);
  // Decoding or a short chunk, with whatever room is left.
  int64_t& size = random.Chance(0.5) ? c.batch : c.q_len;
  for (size = Length(random, 64); size > 1 && Work(c) > kSmallWork;) size = size / 2;
  if (random.Chance(0.3)) c.dtype = random.OneOf({DType::kF32, DType::kF16, DType::kBF16});
  const std::optional<Case> served = Served(std::move(c), generator, random);
  return served && random.Chance(0.3) ? generator.Mutate(*served, random, Work(*served)) : served;
}

std::optional<Case> Models::DrawLarge(const Generator& generator, Random& random, double max_work) {
  const int64_t head_dim = *std::next(head_sizes_.begin(), static_cast<int64_t>(turn_ % head_sizes_.size()));
  const Phase phase = kPhases[turn_ / head_sizes_.size() % std::size(kPhases)];
  turn_ += jobs_;
  Case c;
  while (c.head_dim != head_dim) c = random.Among(models_);

  if (phase == Phase::kLongContext) {  // One key head's share of it is costly enough.
    c.q_heads = std::min(c.q_heads / c.kv_heads, kLeastHeads);
    c.kv_heads = 1;
  }
  DrawLengths(c, phase, random);
  if (phase != Phase::kLongContext) Shard(c, max_work, 1);  // Its rows are counted out.
  FitWork(c, random, 2 * max_work, &c.head_dim);
  return Served(std::move(c), generator, random);
}

}  // namespace attnfuzz
