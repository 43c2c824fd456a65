// A case as one line of JSON.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json_text.h"
#include "cases/recipe/case.h"

namespace attnfuzz {

// Throws InputError for malformed text, an unknown field, fields that contradict each other, or a case past the limits.
Case ParseCase(std::string_view text);

// Any number of cases: one a line, pretty-printed, or in an array. Lines that start with # are comments.
// Errors name `source` and the line.
std::vector<Case> ParseCases(std::string_view text, std::string_view source);

// The members of the canonical line, each as `"name":value`: keys sorted, defaults dropped.
std::vector<std::string> CaseMembers(const Case& c);
std::string CaseLine(const Case& c);

// The canonical members plus every plain field, an absent scale being null. ParseCase reads it back.
json CaseJson(const Case& c);

// A hash of the canonical line, so that a field added later changes no id.
uint64_t CaseId(const Case& c);
std::string IdText(uint64_t id);  // 16 hex digits.

// For people: "f16, 1 head, q_len 1, kv_len 65, head_dim 8, scores needle_last".
std::string Describe(const Case& c);

// Throws InputError if a head size does not fill the blocks of its encoding.
void CheckBlocks(const Case& c);

}  // namespace attnfuzz
