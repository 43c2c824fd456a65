#include "base/machine.h"

#include <malloc.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "base/paths.h"
#include "base/words.h"

namespace attnfuzz {
namespace {

// The least `limit` of this process's cgroup and those above it, in either version of the interface. A container may
// see its own group as the root, under a path that names it from the host's.
double CgroupLimit(const std::string& controller, double (*limit)(const fs::path& group)) {
  double least = INFINITY;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // "0::/PATH", or "4:cpu,cpuacct:/PATH".
    const size_t slash = line.find('/');
    const bool unified = line.starts_with("0::");
    if (slash == std::string::npos ||
        (!unified && std::ranges::count(Split(line.substr(0, slash), ":,"), controller) == 0))
      continue;
    const fs::path root = fs::path("/sys/fs/cgroup") / (unified ? "" : controller);
    for (fs::path group = line.substr(slash + 1);; group = group.parent_path()) {
      least = std::min(least, limit(root / group));
      if (!group.has_relative_path()) break;
    }
  }
  return least;
}

double BytesOf(const fs::path& group) {
  double bytes = 0;
  const bool limited =
      std::ifstream(group / "memory.max") >> bytes || std::ifstream(group / "memory.limit_in_bytes") >> bytes;
  return limited ? bytes : INFINITY;
}

// Without a quota, the second version says "max" and the first -1.
double CoresOf(const fs::path& group) {
  double quota = 0, period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::ceil(quota / period) : INFINITY;
}

}  // namespace

const Memory& UsableMemory() {
  static const Memory kMemory = [] {
    struct sysinfo machine = {};
    rlimit space = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_AS, &space);
    const double installed = sysinfo(&machine) == 0
                                 ? static_cast<double>(machine.totalram + machine.totalswap) * machine.mem_unit
                                 : INFINITY;
    return std::ranges::min(
        {Memory{installed, "this machine has"}, Memory{CgroupLimit("memory", BytesOf), "this cgroup allows"},
         Memory{static_cast<double>(space.rlim_cur), "`ulimit -v` allows"}},
        {}, &Memory::bytes);
  }();
  return kMemory;
}

int UsableCores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  return static_cast<int>(std::min<double>(cores, CgroupLimit("cpu", CoresOf)));
}

void KeepFreedMemory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
}

}  // namespace attnfuzz
