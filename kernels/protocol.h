// How the harness talks to a worker, native or Python. Private to one release: both ends always ship together.
// python/attnfuzz/worker/serving/protocol.py mirrors these structs.
//
// A worker starts with one argument, a JSON object:
//   target   "/path/lib.so", "/path/file.py:function", "package.module:Class.method" or an adapter's name
//   name     Native: the kernel in the plugin. "" picks the only one
//   list     Native: if true, the hello is {"kernels": [a descriptor for each]} and the worker ends
//            Python: if true with no target, it is {"kernels": [{name, usable, install} for each adapter]}
//   device   "cpu", "cuda:1", ... Native: "" picks the one that the kernel declares
//   sanitize True under compute-sanitizer. Native: each tensor then gets its own allocation, with no guard after it
//   threads  How many threads the kernel may use
//   layout   Python: "BHSD", "BSHD" or "BSH" to override the probe, or ""
//   params   Python: the first value of each --param, which the probe passes too
//   backward Python: what --backward or --no-backward says, if either is given
//   known    Python: the descriptor that this kernel sent before a restart, so that the probe need not run again
//   harness  Python: the harness's process id, if it may ask for forks
// A Python worker that has loaded its kernel and can safely fork says {"forks": true}, and from then on is a template.
// For each fresh worker, the harness sends it one byte with a socket and an output pipe attached, and then that
// worker's argument. The template answers {"pid": the new worker}, which the harness adopts as its child and talks to
// as below. A worker's first message is the hello, a JSON object. That is either {"error": one message for the user},
// or a descriptor:
//   name, domain, allow ([names]), invariant, empty_rows, padded_rows, device     as in attnfuzz_kernel
//   tentative  Python: [[a clause that widens the domain by layouts it never promised, the clause that holds without
//              them]]. One about a field that the domain names is left out
//   outputs    Those that it may write, as an OutputSet
//   file       The file that holds the kernel's code. Its repository gives the commit
//   version    If the kernel is in an installed package, that package's version, which then stands for the commit
//   versions   {library, compiler or driver: version}, logged with the run
//   compiles   True if the kernel is known to compile for each shape
//   example    Optional: a case line that the kernel accepted
//   notes      [lines for the user: what the probe found]
//   unused     {option: why the kernel never gets it}, such as {"mask": "no parameter named attn_mask"}
//   unvaried   Python: ["name=value" for each parameter that is the same in every call]
//   backward   Python: what has a backward pass that is not plain autograd, if anything does
//   tests_backward  True if a search draws backward passes unasked. The domain says whether it takes them at all
//   no_gradients    Python: why it does not
//   interpreter  Python: what runs the kernel's device code on the CPU, if anything. It is logged as the device
//   sources    Python: a hash of the modules that it has loaded, apart from installed ones
//   free_bytes, total_bytes   The memory of a GPU, if it tells
//   conventions  Python: what the probe found, for the worker's own use when it comes back inside `known`
// A Python worker whose kernel declares a domain first sends {"parse": its text}, and gets Domain::Equalities as JSON.
// Ahead of the hello, it sends {"probing": its best descriptor so far} before each call of its probe. If
// it then dies or stalls, the harness restarts it with that descriptor as `known`, so that the fault becomes a finding.
// Then it answers each Request with one Reply until the socket closes. Further requests may be waiting, and each reply
// goes out before the next call begins. A message is a u32 length and that many bytes.
#pragma once

#include <cstdint>

#include "attnfuzz_plugin.h"

namespace attnfuzz::protocol {

inline constexpr int kSocketFd = 3;  // A stream socket.
inline constexpr int kArenaFd = 4;   // A memfd that holds the tensors. It may be sparse and far larger than memory.

enum class Action : int32_t {
  kRun,
  kSource,  // Python: run nothing, and reply with source text that makes this call without attnfuzz.
};

struct WireTensor {
  char name[16];
  int32_t dtype, rank;
  int64_t offset;  // Bytes from the start of the frame to the first element.
  int64_t shape[4], strides[4];
};

struct WireOption {
  char name[24];
  double value;  // As in Field.
};

// Followed by its tensors, its extents, its options, and its params as "name\0JSON\0" each. cases/layout/frame.h
// defines Extent (i64 begin, i64 size) and the poison in the outputs (0xFFA5). A worker for another device copies every
// extent there before the call and back after it, at the same offsets.
struct Request {
  Action action;
  int32_t tensor_count, extent_count;
  int32_t repeats;      // The kernel is called this many times, and Reply::ns is their sum.
  int64_t arena_bytes;  // The size of the frame.
  int64_t option_count;
  int64_t arena_start;  // Where the frame lies in the arena. Offsets and extents count from there.
};

// What went wrong on the device, whatever the kernel returned. The text of the reply names the CUDA error.
enum class DeviceError : uint16_t {
  kNone,
  kFault,   // The kernel's work killed the context, as an illegal access does.
  kNoRoom,  // The frame does not fit. The kernel was not called.
  kSetup,   // The frame could not be copied there. Likewise.
};

// Followed by `coverage_count` u32, each (edge index << 8 | hit count), and then the text of the message.
struct Reply {
  int32_t status;         // An attnfuzz_status.
  uint8_t written;        // An OutputSet.
  uint8_t needs_restart;  // The worker cannot be trusted with another call, as after a CUDA error.
  DeviceError device_error;
  int64_t ns;  // The time of the call alone.
  int64_t coverage_count;
  int64_t free_bytes = -1;  // Of a GPU, after the call.
};

static_assert(sizeof(WireTensor) == 96 && sizeof(Request) == 40 && sizeof(Reply) == 32);

}  // namespace attnfuzz::protocol
