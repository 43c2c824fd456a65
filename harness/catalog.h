// From the name of a kernel to the worker that runs it.
#pragma once

#include <string>
#include <vector>

#include "base/paths.h"
#include "harness/process.h"
#include "harness/settings.h"

namespace attnfuzz {

// This program's own file, and the folder beside it with workers, plugins, the Python package and the suites.
fs::path ProgramPath();
fs::path ResourceFolder();

struct BundledKernel {
  std::string name;
  bool python = false;
  std::string domain;  // Native kernels only: an adapter tells its own when it starts.
  std::vector<std::string> allow;
  std::string device;
  bool usable = true;
  bool untried = false;  // An adapter that has never run against its library.
  std::string install;   // How to get a kernel that is not usable.
};

// The kernels of one family, such as "cpu", or of all. Asks `python` which adapters are usable, unless it is empty.
std::vector<BundledKernel> BundledKernels(const std::string& family = "", const std::string& python = "");

// Expands globs over the bundled kernels and drops repeats. Without a GPU in use, a glob that matches other kernels too
// leaves out those that need one. Throws InputError for a name that matches none.
std::vector<std::string> ExpandKernelNames(const std::vector<std::string>& patterns, bool on_gpu);

struct Target {
  bool python = false;
  bool bundled = false;
  std::string target;  // As in kernels/protocol.h.
  std::string name;
  std::string device;  // The default of --device. Empty for a plugin, which declares its own.
};

// Throws InputError if the kernel's file is missing.
Target FindTarget(const Settings& settings);

// The command that starts a worker. `request` is its JSON argument.
Launch WorkerLaunch(bool python, const Settings& settings, const std::string& request);

}  // namespace attnfuzz
