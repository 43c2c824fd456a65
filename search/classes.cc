#include "search/classes.h"

#include <algorithm>
#include <bit>

#include "base/errors.h"
#include "base/words.h"
#include "search/draws.h"

namespace attnfuzz {
namespace {

using enum Aspect::Kind;

struct Row {
  Aspect::Kind kind;
  std::string when;
  std::vector<std::string> classes;
  void (*draw)(Case&, Random&) = nullptr;
  double share = 1;
};

constexpr double kSeldom = 0.4;  // Most of these options hide keys or drown them, and other faults with them.

template <std::vector<int64_t> Case::* kLengths, int64_t Case::* kLongest>
void DrawRagged(Case& c, Random& random) {
  c.*kLengths = Lengths(random, c.batch, c.*kLongest);
}

void DrawOffset(Case& c, Random& random) {
  for (Placement* placement : {&c.storage.q, &c.storage.k, &c.storage.v}) placement->offset = 0;
  random.OneOf({&c.storage.out, &c.storage.mask})->offset = random.Between(0, 1);
}

void DrawSpare(Case& c, Random& random) {
  c.storage.spare_keys = c.storage.spare_seqlen = 0;
  *random.OneOf({&c.storage.spare_keys, &c.storage.spare_keys, &c.storage.spare_seqlen}) = Length(random, 130);
}

// clang-format off
std::vector<Row> Rows() {
  const std::string batched = "form!=packed,paged", masked = "mask!=none", gaps = "padded,padded_odd,inner";
  std::vector<Row> rows = {
      {kChoice, "", {"form=dense", "form=padded", "form=decode", "form=cache", "form=packed", "form=paged", "form=sparse"}},
      {kChoice, "", {"causal=none", "causal=top_left", "causal=bottom_right"}},
      {kChoice, "", {"dtype=f32", "dtype=f16", "dtype=bf16"}},
      {kChoice, "", {"group=1", "group=2,4", "group=3,5,6,7", "group>=8"},
       [](Case& c, Random& random) { c.q_heads = c.kv_heads * random.OneOf({8, 8, 12, 16, 32}); }},
      {kSize, "", {"kv_heads=1", "kv_heads>=2"}, [](Case& c, Random& random) { c.kv_heads = random.OneOf({2, 2, 3, 4}); }},
      {kSize, "", {"batch=1", "batch=2,3", "batch>=4"}, [](Case& c, Random& random) { c.batch = random.Between(2, 9); }},
      {kSize, "", {"head_dim=8,16,32", "head_dim=64", "head_dim=128", "head_dim=72,80,96,112", "head_dim%8=0 head_dim>128",
                   "head_dim%8!=0 head_dim<32", "head_dim%8!=0 head_dim>32"},
       [](Case& c, Random& random) { c.head_dim = random.Chance(0.2) ? random.OneOf({160, 192, 256, 512}) : HeadDim(random); }},
      {kSize, "", {"q_len=1", "q_len=2..16", "q_len=17..128", "q_len>128"},
       [](Case& c, Random& random) { c.q_len = Length(random, 300); }},
      {kSize, "", {"kv_len=1..16", "kv_len=17..128", "kv_len=129..1024", "kv_len>1024"},
       [](Case& c, Random& random) { Steer(c, GetField("kv_len"), static_cast<double>(Length(random, 4200))); }},
      {kSize, "", {"q_len<kv_len", "q_len=kv_len", "q_len>kv_len"}},
      {kSize, "q_len>1", {"q_len%16=0", "q_len%16=1", "q_len%16=2..15"}},
      {kSize, "kv_len>16", {"kv_len%64=0", "kv_len%64=1", "kv_len%64=63", "kv_len%64=2..62"}},
      {kOption, "", {"window=no", "window=yes window_right=-1", "causal=none window_right>=0"}, DrawWindow},
      {kOption, "", {"mask=none", "mask=bool", "mask=additive mask_dtype=same", "mask=additive mask_dtype!=same"}, DrawMask},
      {kChoice, masked, {"mask_broadcast=none,q,k,qk", "mask_broadcast=h,hq,hk,hqk", "mask_broadcast=b,bq,bk,bqk",
                         "mask_broadcast=bh,bhq,bhk,bhqk"}},
      {kOption, "", {"alibi=none", "alibi!=none"}, DrawAlibi, kSeldom},
      {kOption, "", {"sinks=none", "sinks!=none"}, DrawSinks, kSeldom},
      {kOption, "form!=sparse", {"indices=none", "indices!=none"}, DrawKeyLists, kSeldom},
      {kChoice, "form!=dense batch>1 kv_len>1", {"ragged_kv=no", "ragged_kv=yes"}, DrawRagged<&Case::kv_lens, &Case::kv_len>},
      {kChoice, "form=padded,packed,paged,sparse batch>1 q_len>1", {"ragged_q=no", "ragged_q=yes"}, DrawRagged<&Case::q_lens, &Case::q_len>},
      {kOption, "form!=dense,cache batch>1", {"empty=no", "empty=yes"}, DrawEmptySequence},
      {kChoice, "form=paged", {"page_size=1,2,4,8", "page_size=16,32,64", "page_size=128,256", "page_size%8!=0 page_size>4"},
       [](Case& c, Random& random) { c.storage.page_size = random.LogUpTo(200); }},
      {kOption, "form=paged", {"page_order!=far", "page_order=far"}},
      {kChoice, "form=paged window_left>=0", {"freed_pages=no", "freed_pages=yes"}},
      {kOption, "form=padded,packed,paged", {"spare_keys=0 spare_seqlen=0", "form!=paged mask=none spare_keys>0",
                                             "form!=padded spare_keys=0 spare_seqlen>0"}, DrawSpare},
      {kOption, "", {"own_v_dim=no", "own_v_dim=yes"}, [](Case& c, Random& random) { c.v_dim = HeadDim(random); }},
      {kOption, "", {"v_in_k=no", "v_in_k=yes"}, DrawLatent, kSeldom},
      {kOption, "", {"kv_dtype=same", "kv_dtype=e4m3,e5m2", "kv_dtype=i8", "kv_dtype=q8_0,q4_0", "kv_dtype=nvfp4,mxfp4"},
       nullptr, kSeldom},
      {kChoice, "kv_dtype=e4m3,e5m2,i8", {"scales_per=tensor", "scales_per=head", "scales_per=token"}},
      {kOption, "kv_dtype!=same", {"q_dtype=same", "q_dtype!=same"}},
      {kOption, batched, {"layout=BHSD", "layout=BSHD,BSH"}},
      {kOption, "", {"q_strides=contiguous", "q_strides=transposed", "q_strides=" + gaps}},
      {kOption, "", {"k_strides=contiguous", "k_strides=transposed", "k_strides=" + gaps, "k_strides=far,farther"}},
      {kOption, "", {"v_strides=contiguous", "v_strides=transposed", "v_strides=" + gaps, "v_strides=far,farther"}},
      {kOption, "", {"out_strides=contiguous", "out_strides!=contiguous"}},
      {kOption, "", {"q_offset=0 k_offset=0 v_offset=0", "q_offset>0|k_offset>0|v_offset>0"}, DrawOffset},
      {kOption, "", {"shared_buffer=none kv_shared=none", "shared_buffer=kv", "shared_buffer=qkv,same",
                     "form=dense,paged shared_buffer=none kv_shared!=none"}},
      {kChoice, "form=dense,padded,packed,sparse kv_dtype=same v_in_k=no", {"backward=no", "backward=yes"}},
      {kOption, "", {"earlier_calls=no", "earlier_calls=yes"}, DrawEarlierCall},
  };
  const auto after_window = std::ranges::find(rows, kOption, &Row::kind) + 1 - rows.begin();
  for (const Field& field : OptionFields()) {
    if (field.IsNumericOption())
      rows.insert(rows.begin() + after_window, {kOption, "", {field.DefaultClause(), field.DefaultClause("!=")}, field.draw,
                                                 field.effect == Field::kBand ? kSeldom : 1});
  }
  return rows;
}
// clang-format on

struct Table {
  Table() {
    for (const Row& row : Rows()) {
      aspects.push_back({row.kind, Domain::Parse(row.when), row.draw, row.share, classes.size(),
                         classes.size() + row.classes.size()});
      for (const std::string& text : row.classes) classes.push_back({aspects.size() - 1, Domain::Parse(text)});
    }
    if (classes.size() > kMaxClasses) throw InternalError("there are more classes of cases than a ClassSet holds");
  }

  std::vector<Aspect> aspects;
  std::vector<CaseClass> classes;
};

const Table& TheTable() {
  static const Table kTable;
  return kTable;
}

}  // namespace

std::span<const Aspect> Aspects() { return TheTable().aspects; }
std::span<const CaseClass> Classes() { return TheTable().classes; }

ClassSet ClassesOf(const Case& c) {
  ClassSet found;
  const auto classes = Classes();
  for (const Aspect& aspect : Aspects()) {
    for (size_t n = aspect.when.Holds(c) ? aspect.begin : aspect.end; n < aspect.end; ++n) {
      if (!classes[n].domain.Holds(c)) continue;
      found.set(n);
      break;
    }
  }
  return found;
}

std::vector<size_t> Members(const ClassSet& classes) {
  std::vector<size_t> members;
  members.reserve(classes.count());
  for (size_t first = 0; first < kMaxClasses; first += 64) {
    for (uint64_t word = (classes >> first & ClassSet(UINT64_MAX)).to_ullong(); word != 0; word &= word - 1)
      members.push_back(first + std::countr_zero(word));
  }
  return members;
}

std::string ClassesText(const ClassSet& classes) {
  Domain all;
  for (const size_t n : Members(classes)) all = all & Aspects()[Classes()[n].aspect].when & Classes()[n].domain;
  return all.Text();
}

void Enter(size_t index, Case& c, Random& random) {
  const CaseClass& target = Classes()[index];
  const Aspect& aspect = Aspects()[target.aspect];
  aspect.when.Approach(c, random);
  const int64_t group = c.q_heads / std::max<int64_t>(c.kv_heads, 1), kv_heads = c.kv_heads;
  // A draw for an option that is to be off could only disturb the rest.
  if (aspect.draw != nullptr && (aspect.kind != kOption || index != aspect.begin)) aspect.draw(c, random);
  target.domain.Approach(c, random);
  if (c.kv_heads != kv_heads) c.q_heads = c.kv_heads * group;
}

}  // namespace attnfuzz
