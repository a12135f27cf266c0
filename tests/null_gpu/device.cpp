// A GPU that launches nothing. Preloaded, it answers for CUDA's driver and runtime, cuBLAS and NCCL.
// This file has the functions whose answers matter. build.py adds all others, which report success.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

// Under another C++ name than the header's, so that it need declare only the arguments that it reads.
#define EXPORT(name, ...)                                \
    extern "C" long own_##name(__VA_ARGS__) asm(#name); \
    long own_##name(__VA_ARGS__)
#define ANSWER(name, type, value) \
    EXPORT(name, type* out) { return *out = (value), 0; }
#define HANDLE(name) ANSWER(name, long, last_handle += 64)

namespace {

long setting(const char* name, long otherwise) {
    const char* text = getenv(name);
    return text ? atol(text) : otherwise;
}

// Functions, since other libraries call in before this one's globals are initialised.
int capability() { return setting("NULL_GPU_SM", 90); }
size_t capacity() { return size_t(setting("NULL_GPU_MIB", 81079)) << 20; }
bool keeps_values() {
    static bool keeps = setting("NULL_GPU_VALUES", 0);
    return keeps;
}

constexpr int PROCESSORS = 132, MOST_SHARED_BYTES = 232448, CUDA_13 = 13000;
constexpr size_t ADDRESS_SPACE = size_t(1) << 43, PAGE = 2 << 20;

std::atomic<long> last_handle{4096}, launches, waits, modules, capture, captured_stream;
thread_local cudaError_t last_error;
thread_local int current_device;

struct Memory {
    std::mutex mutex;
    // Without values, a host that reads a device pointer crashes, as it would with a real GPU.
    char* start = (char*)mmap(nullptr, ADDRESS_SPACE, keeps_values() ? PROT_READ | PROT_WRITE : PROT_NONE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    size_t handed_out = 0, in_use = 0;
    std::map<void*, size_t> blocks;
    std::map<const char*, size_t> pinned, registered;
};

Memory& memory() {
    static Memory* never_destroyed = new Memory;
    return *never_destroyed;
}

bool on_device(const void* pointer) { return pointer >= memory().start && pointer < memory().start + ADDRESS_SPACE; }

bool is_within(const std::map<const char*, size_t>& blocks, const char* pointer) {
    std::lock_guard<std::mutex> lock(memory().mutex);
    auto block = blocks.upper_bound(pointer);
    return block != blocks.begin() && (--block, pointer < block->first + block->second);
}

bool is_pinned(const char* pointer) {
    return is_within(memory().pinned, pointer) || is_within(memory().registered, pointer);
}

thread_local const void* supplied;
thread_local size_t supplied_bytes;

int copy(void* target, const void* source, size_t bytes) {
    if (keeps_values() || !(on_device(target) || on_device(source)))
        memmove(target, source, bytes);
    else if (!on_device(target) && !is_within(memory().registered, (char*)target))  // untouched, it takes no memory
        bytes == supplied_bytes ? memcpy(target, supplied, bytes) : memset(target, 0, bytes);
    return 0;
}

struct Launch {
    dim3 grid, block;
    size_t shared_bytes;
    void* stream;
};
thread_local Launch pushed;

bool refused(Launch launch) {
    auto [grid, block, shared_bytes, stream] = launch;
    launches++;
    bool grid_fits = grid.x && grid.y && grid.z && grid.x < 1u << 31 && grid.y < 65536 && grid.z < 65536;
    if (grid_fits && block.x * block.y * block.z <= 1024 && shared_bytes <= MOST_SHARED_BYTES) return false;
    fprintf(stderr, "null GPU: no launch has the grid (%u, %u, %u), the block (%u, %u, %u) and %zu shared bytes\n",
            grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes);
    return true;
}

int by_runtime(Launch launch) { return refused(launch) ? last_error = cudaErrorInvalidConfiguration : cudaSuccess; }

int attribute(int which) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
        case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
        case cudaDevAttrMultiProcessorCount: return PROCESSORS;
        case cudaDevAttrWarpSize:
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxBlockDimX:
        case cudaDevAttrMaxBlockDimY: return 1024;
        case cudaDevAttrMaxBlockDimZ: return 64;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MOST_SHARED_BYTES;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return MOST_SHARED_BYTES + 1024;
        case cudaDevAttrL2CacheSize: return 50 << 20;
        case cudaDevAttrClockRate: return 1980000;
        case cudaDevAttrMemoryClockRate: return 2619000;
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        case cudaDevAttrUnifiedAddressing:
        case cudaDevAttrCooperativeLaunch:
        case cudaDevAttrClusterLaunch: return 1;
        default: return 0;
    }
}

int find_function(const char* name, void** function, int* missing) {
    static void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    // Callers mean the newest version, but for this one, whose second takes other arguments.
    *function = strcmp(name, "cuCtxGetDevice") ? dlsym(library, (std::string(name) + "_v2").c_str()) : nullptr;
    if (!*function) *function = dlsym(library, name);
    if (missing) *missing = !*function;
    return 0;
}

}  // namespace

// For the tests.
EXPORT(null_gpu_launches) { return launches; }
EXPORT(null_gpu_waits) { return waits; }
EXPORT(null_gpu_modules) { return modules; }
EXPORT(null_gpu_supply, const void* values, size_t bytes) { return supplied = values, supplied_bytes = bytes, 0; }

// The device.
ANSWER(cudaGetDeviceCount, int, 8)
ANSWER(cuDeviceGetCount, int, 8)
ANSWER(cudaGetDevice, int, current_device)
ANSWER(cuCtxGetDevice, int, current_device)
ANSWER(cudaDriverGetVersion, int, CUDA_13)
ANSWER(cudaRuntimeGetVersion, int, CUDA_13)
ANSWER(cuDriverGetVersion, int, CUDA_13)
ANSWER(cuCtxGetCurrent, long, 64)
ANSWER(cuDevicePrimaryCtxRetain, long, 64)
ANSWER(cuCtxGetLimit, size_t, 1 << 30)
EXPORT(cudaSetDevice, int device) { return current_device = device, 0; }
EXPORT(cuDeviceGet, int* device, int ordinal) { return *device = ordinal, 0; }
EXPORT(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }
EXPORT(cudaDeviceGetAttribute, int* value, int which) { return *value = attribute(which), 0; }
EXPORT(cuDeviceGetAttribute, int* value, int which) { return *value = attribute(which), 0; }
EXPORT(cudaGetDeviceProperties, cudaDeviceProp* device) {
    *device = {};
    snprintf(device->name, sizeof device->name, "null GPU (sm_%d)", capability());
    device->totalGlobalMem = capacity();
    device->major = attribute(cudaDevAttrComputeCapabilityMajor);
    device->minor = attribute(cudaDevAttrComputeCapabilityMinor);
    device->multiProcessorCount = PROCESSORS;
    device->warpSize = attribute(cudaDevAttrWarpSize);
    device->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    device->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    device->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    device->sharedMemPerBlockOptin = MOST_SHARED_BYTES;
    device->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    device->regsPerBlock = device->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
    device->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    device->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    for (int axis = 0; axis < 3; axis++) {
        device->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
        device->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    }
    return 0;
}

// Errors.
EXPORT(cudaPeekAtLastError) { return last_error; }
EXPORT(cudaGetLastError) {
    cudaError_t error = last_error;
    return last_error = cudaSuccess, error;
}
EXPORT(cudaGetErrorString, int error) {
    return (long)(error == cudaErrorMemoryAllocation ? "out of memory" : "refused by the null GPU");
}
EXPORT(cudaGetErrorName, int error) { return own_cudaGetErrorString(error); }
EXPORT(cuGetErrorString, int error, long* text) { return *text = own_cudaGetErrorString(error), 0; }
EXPORT(cuGetErrorName, int error, long* text) { return own_cuGetErrorString(error, text); }

// Memory.
EXPORT(cudaMemGetInfo, size_t* free, size_t* total) { return *total = capacity(), *free = *total - memory().in_use, 0; }
EXPORT(cudaMalloc, void** pointer, size_t bytes) {
    Memory& all = memory();
    std::lock_guard<std::mutex> lock(all.mutex);
    bytes = (bytes + PAGE - 1) / PAGE * PAGE;
    if (all.in_use + bytes > capacity()) return last_error = cudaErrorMemoryAllocation;
    *pointer = all.start + all.handed_out;
    all.blocks[*pointer] = bytes;
    all.handed_out += bytes;
    all.in_use += bytes;
    return 0;
}
EXPORT(cudaFree, void* pointer) {
    Memory& all = memory();
    std::lock_guard<std::mutex> lock(all.mutex);
    if (auto block = all.blocks.extract(pointer)) all.in_use -= block.mapped(), waits++;
    return 0;
}
EXPORT(cudaHostAlloc, void** pointer, size_t bytes) {
    std::lock_guard<std::mutex> lock(memory().mutex);
    if (posix_memalign(pointer, 4096, bytes)) return last_error = cudaErrorMemoryAllocation;
    return memory().pinned[(char*)*pointer] = bytes, 0;
}
EXPORT(cudaMallocHost, void** pointer, size_t bytes) { return own_cudaHostAlloc(pointer, bytes); }
EXPORT(cudaHostRegister, char* pointer, size_t bytes) {
    if (is_pinned(pointer)) return last_error = cudaErrorHostMemoryAlreadyRegistered;
    std::lock_guard<std::mutex> lock(memory().mutex);
    return memory().registered[pointer] = bytes, 0;
}
EXPORT(cudaHostUnregister, char* pointer) {
    std::lock_guard<std::mutex> lock(memory().mutex);
    if (!memory().registered.erase(pointer)) return last_error = cudaErrorHostMemoryNotRegistered;
    return 0;
}
EXPORT(cudaPointerGetAttributes, cudaPointerAttributes* found, char* pointer) {
    *found = {};
    found->device = current_device;
    found->devicePointer = pointer;
    if (on_device(pointer) || is_pinned(pointer))
        found->type = on_device(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    return 0;
}
EXPORT(cuPointerGetAttribute, void** device_pointer, int, char* pointer) {
    *device_pointer = pointer;
    return !pointer || on_device(pointer) || is_pinned(pointer) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
EXPORT(cudaMemcpy, void* target, void* source, size_t bytes) { return waits++, copy(target, source, bytes); }
EXPORT(cudaMemcpyAsync, void* target, void* source, size_t bytes) { return launches++, copy(target, source, bytes); }
EXPORT(cudaMemsetAsync, void* target, int value, size_t bytes) {
    if (keeps_values()) memset(target, value, bytes);
    return launches++, 0;
}

// Streams and events.
HANDLE(cudaStreamCreate)
HANDLE(cudaStreamCreateWithFlags)
HANDLE(cudaStreamCreateWithPriority)
HANDLE(cudaEventCreate)
HANDLE(cudaEventCreateWithFlags)
ANSWER(cudaEventElapsedTime, float, 50)  // ms: long, so that an autotuner tries each kernel only a few times
EXPORT(cudaDeviceGetStreamPriorityRange, int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
// As on a real device, the host may not wait for a stream while that is captured.
EXPORT(cudaStreamBeginCapture, long stream) { return captured_stream = stream, capture = ++last_handle, 0; }
EXPORT(cudaStreamEndCapture, void*, long* graph) { return *graph = capture.exchange(0), 0; }
EXPORT(cudaStreamIsCapturing, void*, int* status) {
    return *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, 0;
}
EXPORT(cudaStreamGetCaptureInfo, void* stream, int* status, long* id) {
    if (id) *id = capture;
    return own_cudaStreamIsCapturing(stream, status);
}
HANDLE(cudaGraphInstantiateWithFlags)
EXPORT(cudaStreamSynchronize, long stream) {
    return waits++, capture && stream == captured_stream ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}
EXPORT(cudaEventSynchronize) { return waits++, 0; }
EXPORT(cudaDeviceSynchronize) { return waits++, capture ? cudaErrorStreamCaptureUnsupported : cudaSuccess; }

// Code. A module is loaded after each compilation.
#define LOADS(name) ANSWER(name, long, (modules++, last_handle += 64))
LOADS(cuModuleLoad)
LOADS(cuModuleLoadData)
LOADS(cuModuleLoadDataEx)
LOADS(cuLibraryLoadData)
HANDLE(cuModuleGetFunction)
HANDLE(cuLibraryGetKernel)
HANDLE(__cudaGetKernel)
EXPORT(__cudaRegisterFatBinary) { return (long)&last_handle; }
EXPORT(cudaFuncGetAttributes, cudaFuncAttributes* kernel) {
    *kernel = {};
    kernel->ptxVersion = kernel->binaryVersion = capability();
    return kernel->maxThreadsPerBlock = 1024, kernel->numRegs = 32, 0;
}
EXPORT(cuFuncGetAttribute, int* value, int which) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return 0;
}
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
ANSWER(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
ANSWER(cudaOccupancyMaxActiveClusters, int, PROCESSORS / 2)
ANSWER(cuOccupancyMaxActiveClusters, int, PROCESSORS / 2)
EXPORT(cuGetProcAddress, const char* name, void** function) { return find_function(name, function, nullptr); }
EXPORT(cuGetProcAddress_v2, const char* name, void** function, int, long, int* missing) {
    return find_function(name, function, missing);
}
EXPORT(cudaGetDriverEntryPoint, const char* name, void** function, long, int* missing) {
    return find_function(name, function, missing);
}
EXPORT(cudaGetDriverEntryPointByVersion, const char* name, void** function, int, long, int* missing) {
    return find_function(name, function, missing);
}
// A library with a runtime of its own, as cuDNN has, asks for the driver's private tables. So it finds no device.
EXPORT(cuGetExportTable) { return CUDA_ERROR_NOT_SUPPORTED; }

// Launches.
EXPORT(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
    return pushed = {grid, block, shared_bytes, stream}, 0;
}
EXPORT(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
    return *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes, *stream = pushed.stream, 0;
}
EXPORT(cudaLaunchKernel, void*, dim3 grid, dim3 block, void**, size_t shared) { return by_runtime({grid, block, shared}); }
EXPORT(__cudaLaunchKernel, void*, dim3 grid, dim3 block, void**, size_t shared) { return by_runtime({grid, block, shared}); }
EXPORT(cudaLaunchKernelExC, cudaLaunchConfig_t* c) { return by_runtime({c->gridDim, c->blockDim, c->dynamicSmemBytes}); }
EXPORT(cuLaunchKernel, void*, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j, unsigned k, unsigned shared) {
    return refused({{x, y, z}, {i, j, k}, shared});
}
EXPORT(cuLaunchKernelEx, CUlaunchConfig* c) {
    return refused({{c->gridDimX, c->gridDimY, c->gridDimZ}, {c->blockDimX, c->blockDimY, c->blockDimZ}, c->sharedMemBytes});
}

// flash-attn 4's kernels reach a runtime of their own by these names.
#define SAME_AS(name, ...) EXPORT(_##name, void* first, long second) { return own_##name(__VA_ARGS__); }
SAME_AS(cudaGetDevice, (int*)first)
SAME_AS(cudaGetDeviceCount, (int*)first)
SAME_AS(cudaDeviceGetAttribute, (int*)first, second)
EXPORT(_cudaLaunchKernelEx, cudaLaunchConfig_t* launch) { return own_cudaLaunchKernelExC(launch); }
EXPORT(cuda_dialect_init_library_once, long* library) {
    if (!*library) modules++, *library = last_handle += 64;
    return 0;
}
EXPORT(cuda_dialect_unload_library_once) { return 0; }
HANDLE(_cudaLibraryGetKernel)
EXPORT(_cudaFuncSetAttribute) { return 0; }

// cuBLAS and NCCL: a matmul or a collective counts as one launch.
#define LAUNCHES(name) \
    EXPORT(name) { return launches++, 0; }
HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)
HANDLE(cublasLtMatmulDescCreate)
HANDLE(cublasLtMatrixLayoutCreate)
HANDLE(cublasLtMatmulPreferenceCreate)
EXPORT(cublasLtGetVersion) { return 130100; }
EXPORT(cublasLtMatmulAlgoGetHeuristic, void*, void*, void*, void*, void*, void*, void*, int, void* best, int* count) {
    return memset(best, 0, 96), *count = 1, 0;  // the size of a cublasLtMatmulHeuristicResult_t
}
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
HANDLE(ncclCommInitRank)
HANDLE(ncclCommInitRankConfig)
EXPORT(ncclCommGetAsyncError, void*, int* error) { return *error = 0; }
LAUNCHES(ncclAllReduce)
LAUNCHES(ncclAllGather)
LAUNCHES(ncclReduceScatter)
LAUNCHES(ncclBroadcast)
LAUNCHES(ncclSend)
LAUNCHES(ncclRecv)
