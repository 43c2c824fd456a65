// How much of this machine the process may use.
#pragma once

namespace attnfuzz {

struct Memory {
  double bytes;
  const char* bound;  // Completes "and ... 8 GiB".
};

// The least of what is installed, what the cgroup allows and `ulimit -v`.
const Memory& UsableMemory();

// By the affinity and the cgroup's quota.
int UsableCores();

// Keeps freed blocks of up to 32 MiB for the next case. Asking the system for them again costs a fault for every page.
void KeepFreedMemory();

}  // namespace attnfuzz
