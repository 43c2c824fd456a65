// The tensors of a call that have a row for each token: Q, K and V as they are stored, and scales that differ by token.
// The forms lay them all out alike.
#pragma once

#include <string>
#include <vector>

#include "cases/call.h"

namespace attnfuzz {

// What slots hold that the kernel must ignore: bytes that repeat along a row.
struct Unused {
  std::array<std::byte, 34> bytes{};
  int64_t size = 0;
};

// A loud key outscores the real ones, and a loud value swamps them.
enum class Holds { kKeys, kValues };
Unused UnusedOf(DType dtype, Fill fill, Holds holds);

struct Plane {
  std::string name;  // In a form without a cache.
  Tensor values;     // [B, H, S, width]
  Placement placement;
  Unused unused;
  bool is_scales = false;

  std::string CacheName() const { return is_scales ? name : name + "_cache"; }
  bool IsOfValues() const { return name[0] == 'v'; }
};

std::vector<Plane> QueryPlanes(const Call& call);
std::vector<Plane> KeyPlanes(const Call& call);  // K's come before V's.

// The elements in a row of K or V.
int64_t StoredWidth(const Attention& attention, int64_t channels);

}  // namespace attnfuzz
