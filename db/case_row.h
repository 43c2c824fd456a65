// A case in the encoding of the tables. A job makes it, so that the one writer has little left to do.
#pragma once

#include <cstdint>
#include <string>

#include "cases/recipe/case.h"

namespace attnfuzz {

struct CaseRow {
  struct Plain {
    uint64_t id;
    int64_t dtype, batch, q_heads, kv_heads, q_len, kv_len, head_dim, causal, seed;
    double scale;  // NaN if absent.
  } plain;
  std::string members;  // Of the other fields: the terms, each ended by a newline, and then the rest between commas.

  static CaseRow Of(const Case& c);
};

}  // namespace attnfuzz
