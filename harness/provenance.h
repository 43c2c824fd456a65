// Which code ran, and on what.
#pragma once

#include <string>

#include "harness/kernel.h"

namespace attnfuzz {

struct Commit {
  std::string id;    // A git hash, with "-dirty" after it if so; a package's version; or a hash of the kernel's file.
  std::string repo;  // The top folder, if git gave the id.
  std::string subject;  // Likewise.
  // A hash that changes with the kernel's code or libraries, committed or not, and whatever --commit says.
  std::string code;
};

// Throws InputError if --repo is no repository.
Commit CommitOf(const Settings& settings, const Descriptor& descriptor);

// The kind of machine, without its name: "Intel(R) Xeon(R) ..., x86_64, 16 cores". Times compare only within one kind.
std::string MachineKind();

std::string_view ProgramVersion();

}  // namespace attnfuzz
