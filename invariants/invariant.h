// What a kernel may promise that the bits of its outputs do not depend on. docs/invariants.md explains each.
#pragma once

#include <bitset>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "invariants/relative.h"

namespace attnfuzz {

enum InvariantId { kRepeat, kBatch, kChunks, kPlacement, kHiddenKeys };

struct Invariant {
  InvariantId id;
  const char* name;
  // The calls that must agree with a case's last one. None if the case says nothing about the invariant.
  std::vector<Relative> (*relatives)(const Original&);
  bool reshapes;           // Its calls have other shapes or strides, for which a kernel may have to compile.
  const char* takes;       // What a case must have to be tried under it, for a message.
  const char* suits = "";  // The same as a domain, where few cases have it by chance.
};

// Each is in the file of its name.
std::vector<Relative> Repeats(const Original& original);
std::vector<Relative> SequencesAlone(const Original& original);
std::vector<Relative> Chunks(const Original& original);
std::vector<Relative> PlainlyPlaced(const Original& original);
std::vector<Relative> WithOtherHiddenKeys(const Original& original);

inline constexpr Invariant kInvariants[] = {
    {kRepeat, "repeat", Repeats, false, "no corner in it"},
    {kBatch, "batch", SequencesAlone, true, "two or more sequences, one of which the kernel takes alone", "batch>=2"},
    {kChunks, "chunks", Chunks, true, "causal attention on two or more queries, part of which the kernel takes alone",
     "causal!=none q_len>=2 ragged_q=no surplus_queries=no causal=bottom_right|q_len=kv_len"},
    {kPlacement, "placement", PlainlyPlaced, true, "a choice of strides, capacities or pages"},
    {kHiddenKeys, "hidden", WithOtherHiddenKeys, false, "a key that some query does not see"},
};

inline constexpr size_t kInvariantCount = std::size(kInvariants);
using Invariants = std::bitset<kInvariantCount>;

// The set of that one, or of none.
inline Invariants Only(std::optional<InvariantId> id) { return id ? Invariants().set(*id) : Invariants(); }

// Both throw InputError for an unknown name. The second takes names separated by commas, or "all".
InvariantId ParseInvariant(std::string_view name);
Invariants ParseInvariants(std::string_view text);

}  // namespace attnfuzz
