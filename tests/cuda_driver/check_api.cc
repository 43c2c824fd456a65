// Compiles only if kernels/worker/device_api.h agrees with the toolkit's cuda.h. tests/test_cuda_worker.py compiles it.
#include "kernels/worker/device_api.h"
// clang-format off: ours comes first, since cuda.h renames functions with macros.
#include <cuda.h>
// clang-format on

#include <string_view>
#include <type_traits>

namespace ours = attnfuzz::cuda;

// Here the parameters name the toolkit's types, and `name` expands to the symbol that the toolkit would link.
#define TEXT(word) std::string_view(#word)
#define SAME_FUNCTION(name, symbol, parameters)                       \
  static_assert(std::is_same_v<decltype(name), CUresult parameters>); \
  static_assert(TEXT(name) == #symbol || std::string_view(#symbol) == "cuEventElapsedTime");
ATTNFUZZ_DRIVER_FUNCTIONS(SAME_FUNCTION)

#define SAME_SIZE(type) static_assert(sizeof(type) == sizeof(ours::type) && alignof(type) == alignof(ours::type))
SAME_SIZE(CUresult);
SAME_SIZE(CUdevice);
SAME_SIZE(CUdeviceptr);
SAME_SIZE(CUcontext);
SAME_SIZE(CUstream);
SAME_SIZE(CUevent);
SAME_SIZE(CUmemGenericAllocationHandle);
SAME_SIZE(CUmemAllocationGranularity_flags);
SAME_SIZE(CUmemLocation);
SAME_SIZE(CUmemAllocationProp);
SAME_SIZE(CUmemAccessDesc);

#define SAME_OFFSET(type, member) static_assert(offsetof(type, member) == offsetof(ours::type, member))
SAME_OFFSET(CUmemLocation, type);
SAME_OFFSET(CUmemLocation, id);
SAME_OFFSET(CUmemAllocationProp, type);
SAME_OFFSET(CUmemAllocationProp, location);
SAME_OFFSET(CUmemAccessDesc, location);
SAME_OFFSET(CUmemAccessDesc, flags);

static_assert(ours::kSuccess == CUDA_SUCCESS && ours::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY &&
              ours::kStubLibrary == CUDA_ERROR_STUB_LIBRARY && ours::kNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(ours::kOnDevice == CU_MEM_LOCATION_TYPE_DEVICE && ours::kPinned == CU_MEM_ALLOCATION_TYPE_PINNED &&
              ours::kReadWrite == CU_MEM_ACCESS_FLAGS_PROT_READWRITE &&
              ours::kLeastGranularity == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
