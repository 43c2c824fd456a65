#include "history/drift/slices.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <unordered_set>

#include "cases/recipe/domain.h"

namespace attnfuzz {
namespace {

using Cases = std::vector<const Case*>;
using Texts = std::vector<std::string>;

// The powers of two from `least` up to the field's largest value.
std::vector<int64_t> Cuts(const Cases& cases, int64_t Case::* field, int64_t least) {
  int64_t most = 0;
  for (const Case* c : cases) most = std::max(most, c->*field);
  std::vector<int64_t> cuts;
  for (int64_t cut = least; cut <= most; cut *= 2) cuts.push_back(cut);
  return cuts;
}

Texts Sides(std::string_view name, const std::vector<int64_t>& cuts) {
  Texts texts;
  for (const int64_t cut : cuts) {
    texts.push_back(fmt::format("{}={}..", name, cut + 1));
    texts.push_back(fmt::format("{}<={}", name, cut));
  }
  return texts;
}

// Ranges that start at a power of two, or lie between two.
Texts FineLengths(const std::vector<int64_t>& cuts) {
  std::vector<int64_t> below = cuts;
  for (int64_t& cut : below) --cut;
  Texts texts = Sides("kv_len", below);
  for (size_t low = 0; low < cuts.size(); ++low) {
    for (size_t high = low + 1; high < cuts.size(); ++high) {
      texts.push_back(fmt::format("kv_len={}..{}", cuts[low] + 1, cuts[high]));
    }
  }
  return texts;
}

Texts OptionSlices(const Cases& cases) {
  Texts texts;
  for (const char* name :
       {"form", "causal", "head_dim", "layout", "grouped", "own_v_dim", "kv_dtype", "scores", "values"}) {
    const Field& field = GetField(name);
    std::set<double> seen;
    for (const Case* c : cases) seen.insert(field.get(*c));
    for (const double value : seen) texts.push_back(fmt::format("{}={}", name, field.Text(value)));
  }
  for (const Field& field : OptionFields())
    if (field.Is(Field::kOptIn)) texts.push_back(field.DefaultClause("!="));
  texts.insert(texts.end(),
               {"form!=dense", "kv_dtype!=same", "scores!=normal", "values!=normal", "window_left=0..", "mask!=none",
                "mask=bool", "mask=additive", "mask!=none form=dense", "batch=1", "batch=2..", "q_len=kv_len",
                "kv_len%16=0", "kv_len%16!=0", "kv_len%128=0", "kv_len%128!=0"});
  for (const Texts& sides :
       {Sides("head_dim", Cuts(cases, &Case::head_dim, 16)), Sides("q_len", Cuts(cases, &Case::q_len, 1))}) {
    texts.insert(texts.end(), sides.begin(), sides.end());
  }
  return texts;
}

// Gathers slices, and keeps the first of any with the same members.
class Family {
 public:
  explicit Family(const Cases& cases) : cases_(cases) { Single({""}); }

  // Members come from the parsed text, so a slice means just what --only makes of it.
  std::vector<Slice> Single(const Texts& texts) {
    std::vector<Slice> added;
    for (const std::string& text : texts) {
      const Domain domain = Domain::Parse(text);
      Slice slice{text, text.empty() ? 0 : 1, CaseSet(cases_.size())};
      for (size_t i = 0; i < cases_.size(); ++i) {
        if (domain.Contains(*cases_[i])) slice.members.Add(i);
      }
      if (IsNew(slice.members)) added.push_back(slices_.emplace_back(std::move(slice)));
    }
    return added;
  }

  void Cross(const std::vector<Slice>& left, const std::vector<Slice>& right) {
    for (const Slice& a : left) {
      for (const Slice& b : right) {
        CaseSet members = a.members & b.members;
        if (IsNew(members)) slices_.push_back({a.text + " " + b.text, a.conditions + b.conditions, std::move(members)});
      }
    }
  }

  std::vector<Slice>& slices() { return slices_; }

 private:
  bool IsNew(const CaseSet& members) { return members.Count() > 0 && seen_.insert(members.Hash()).second; }

  const Cases& cases_;
  std::vector<Slice> slices_;
  std::unordered_set<uint64_t> seen_;
};

}  // namespace

CaseSet CaseSet::operator&(const CaseSet& other) const {
  CaseSet both = *this;
  for (size_t w = 0; w < words_.size(); ++w) both.words_[w] &= other.words_[w];
  return both;
}

CaseSet CaseSet::Without(const CaseSet& other) const {
  CaseSet rest = *this;
  for (size_t w = 0; w < words_.size(); ++w) rest.words_[w] &= ~other.words_[w];
  return rest;
}

int64_t CaseSet::CountShared(const CaseSet& other) const {
  int64_t count = 0;
  for (size_t w = 0; w < words_.size(); ++w) count += std::popcount(words_[w] & other.words_[w]);
  return count;
}

uint64_t CaseSet::Hash() const {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(uint64_t)});
}

std::vector<size_t> CaseSet::Indices() const {
  std::vector<size_t> indices;
  ForShared(*this, [&](size_t i) { indices.push_back(i); });
  return indices;
}

std::vector<Slice> SlicesOf(const Cases& cases) {
  Family family(cases);
  const std::vector<int64_t> cuts = Cuts(cases, &Case::kv_len, 16);
  const auto dtypes =
      family.Single({"dtype=f16", "dtype=bf16", "dtype=f32", "dtype=f16,bf16", "dtype=f32,f16", "dtype=f32,bf16"});
  const auto lengths = family.Single(Sides("kv_len", cuts));
  const auto options = family.Single(OptionSlices(cases));
  const auto fine_lengths = family.Single(FineLengths(cuts));

  const auto start = std::ssize(family.slices());
  family.Cross(dtypes, lengths);
  const std::vector<Slice> typed_lengths(family.slices().begin() + start, family.slices().end());
  family.Cross(dtypes, options);
  family.Cross(dtypes, fine_lengths);
  family.Cross(lengths, options);
  family.Cross(typed_lengths, options);
  return std::move(family.slices());
}

}  // namespace attnfuzz
