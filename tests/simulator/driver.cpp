// A stand-in for libcuda.so. Work runs inside the call that submits it, so streams are always idle.
// While it plays Windows, work runs inside the call that asks about it.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "machine.h"
#include "windows.h"

extern "C" unsigned long long simulator_tensor_flops;

namespace {

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    LAUNCH_TIMEOUT = 702,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_READY = 600,
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
    UNKNOWN = 999,
};

const std::map<int, const char *> ERROR_NAMES = {
    {SUCCESS, "CUDA_SUCCESS"},
    {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE"},
    {OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
    {INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE"},
    {INVALID_IMAGE, "CUDA_ERROR_INVALID_IMAGE"},
    {INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT"},
    {INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE"},
    {ILLEGAL_STATE, "CUDA_ERROR_ILLEGAL_STATE"},
    {NOT_FOUND, "CUDA_ERROR_NOT_FOUND"},
    {LAUNCH_TIMEOUT, "CUDA_ERROR_LAUNCH_TIMEOUT"},
    {ALREADY_REGISTERED, "CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED"},
    {NOT_REGISTERED, "CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED"},
    {LAUNCH_FAILED, "CUDA_ERROR_LAUNCH_FAILED"},
    {CAPTURE_UNSUPPORTED, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"},
    {UNKNOWN, "CUDA_ERROR_UNKNOWN"},
};

constexpr size_t PAGE_BYTES = 4096, ALIGN_BYTES = 256, GUARD_BYTES = 1 << 20;
constexpr size_t GARBAGE_LIMIT_BYTES = 256 << 20;
constexpr unsigned EVENT_DISABLE_TIMING = 2;
constexpr int MAX_DEVICES = 8;

using simulator::DEFAULT_SHARED_BYTES;
using Clock = std::chrono::steady_clock;
using Graph = std::vector<std::function<Result()>>;

// What every kernel is said to need. As on a card, a launch grows a stack that is too small.
constexpr int STACK_BYTES = 112;

struct Context {
    size_t used_bytes, stack_bytes;
};

struct Region {
    size_t bytes;
    Context *owner;
    // Where kernels see it, if that is elsewhere.
    char *mapped = nullptr;
};
using Regions = std::map<char *, Region>;

struct Stream {
    std::unique_ptr<Graph> capture;
    // A graph that runs on a thread of its own.
    std::future<Result> running;
};

struct Event {
    unsigned flags;
    Clock::time_point recorded;
};

struct Function {
    const simulator::Kernel *kernel;
    Context *owner;
    unsigned dynamic_limit_bytes = DEFAULT_SHARED_BYTES, total_limit_bytes = DEFAULT_SHARED_BYTES;
};

struct Module {
    void *library;
    Context *owner;
    bool fences;
    std::map<std::string, Function> functions;
};

struct LaunchConfig {
    uint3 grid, block;
    unsigned shared_bytes;
    Stream *stream;
    void *attributes;
    unsigned attribute_count;
};

int arch, shared_bytes, device_count, clock_khz;
std::string card_name;
size_t capacity_bytes;
Context contexts[MAX_DEVICES];
thread_local Context *current;
std::mutex tables;
Regions allocations, registrations;
// As on a card, a kernel's fault fails all later work.
std::atomic<Result> sticky;
std::string fault;
thread_local std::pair<int, std::string> refusal;

// Calls that allocate, copy, launch or wait are counted, so that a test can fail any one of them.
std::vector<const char *> calls;
size_t failing_call = SIZE_MAX;
bool failure_sticks;
// Streams, events, modules and graphs that have not been destroyed.
std::atomic<size_t> handles;
// As on some cards, unloading does not undo the load of a module with a fence of system scope. Its
// first load counts as part of the context, and each later one as a handle that is never destroyed.
std::set<std::pair<Context *, void *>> fencing_libraries;

Result attempt(const char *name, Result failure) {
    std::lock_guard lock(tables);
    if (failing_call == SIZE_MAX) return SUCCESS;
    calls.push_back(name);
    if (calls.size() - 1 != failing_call) return SUCCESS;
    return failure_sticks ? (sticky = UNKNOWN) : failure;
}

windows::Model wddm;
windows::Batches batches;
double shortest_hold_s;
// A replayed graph may run beside its caller, as it must if it waits for what the caller does next.
bool detaches_graphs;

Result run_graph(Graph *graph) {
    for (auto &work : *graph)
        if (Result result = work()) return result;
    return SUCCESS;
}

Result refuse(Result result, const char *cause) {
    fprintf(stderr, "simulator: %s\n", cause);
    refusal = {result, cause};
    return result;
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// The caller holds `tables`.
Regions::iterator overlapping(Regions &regions, const char *begin, size_t bytes) {
    auto after = regions.lower_bound((char *)begin + bytes);
    if (after == regions.begin()) return regions.end();
    --after;
    return after->first + after->second.bytes > begin ? after : regions.end();
}

bool inside(Regions &regions, const char *begin, size_t bytes) {
    std::lock_guard lock(tables);
    auto found = overlapping(regions, begin, bytes);
    return found != regions.end() && found->first <= begin &&
           begin + bytes <= found->first + found->second.bytes;
}

bool capturing(Stream *stream) { return stream && stream->capture; }

Result submit(Stream *stream, std::function<Result()> work, bool is_graph = false) {
    if (capturing(stream)) stream->capture->push_back(std::move(work));
    else if (wddm.playing) batches.add({current, stream, std::move(work), is_graph});
    else return work();
    return SUCCESS;
}

// Whether some words hold the host's address of pinned memory, which a kernel could not follow.
bool names_host_address(const char *words, size_t bytes) {
    if (registrations.empty()) return false;
    char *lowest = registrations.begin()->first;
    char *highest = registrations.rbegin()->first + registrations.rbegin()->second.bytes;
    for (auto word = (char *const *)words; bytes >= 8; bytes -= 8, word++)
        if (*word >= lowest && *word < highest && inside(registrations, *word, 1)) return true;
    return false;
}

// Runs a batch, all of which the watchdog times as one.
Result flush(Stream *stream = nullptr) {
    auto batch = batches.take(current, stream);
    unsigned long long flops_before = simulator_tensor_flops;
    for (auto &held : batch) {
        double held_s = std::chrono::duration<double>(Clock::now() - held.queued).count();
        if (held.is_graph) shortest_hold_s = std::min(shortest_hold_s, held_s);
        if (Result result = Result(held.work())) return result;
    }
    if (batch.empty()) return SUCCESS;
    for (auto &[address, region] : allocations)
        if (names_host_address(address, region.bytes))
            return sticky = refuse(LAUNCH_FAILED, "the card holds the host's address of pinned memory");
    if ((simulator_tensor_flops - flops_before) / wddm.tensor_flops_per_s > windows::WATCHDOG_S)
        return sticky = refuse(LAUNCH_TIMEOUT, "the watchdog reset the card");
    return SUCCESS;
}

Result ready() {
    return current ? sticky.load() : refuse(INVALID_CONTEXT, "this thread has no current context");
}

Result idle(Stream *stream) { return capturing(stream) ? CAPTURE_UNSUPPORTED : ready(); }

Result copy(char *to, const char *from, size_t bytes, Stream *stream, bool to_card, bool from_card) {
    if (Result result = ready(); result || !bytes) return result;
    for (auto [address, on_card] : {std::pair<const char *, bool>{to, to_card}, {from, from_card}}) {
        if (inside(registrations, address, bytes)) continue;
        if (on_card && !inside(allocations, address, bytes))
            return refuse(INVALID_VALUE, "a copy does not lie within one device allocation");
        if (!on_card && inside(registrations, address, 1))
            return refuse(INVALID_VALUE, "a copy runs past the end of a pinned range");
    }
    auto work = [=] { return memmove(to, from, bytes), SUCCESS; };
    // The host's end of a copy that is not pinned is done with when the call returns.
    bool pageable = !(to_card && from_card) && !inside(registrations, to_card ? from : to, bytes);
    if (!pageable || capturing(stream)) return submit(stream, work);
    Result result = flush();
    return result ? result : work();
}

// A parameter that the caller gets back.
template <class T, class V> Result give(T *out, V value) { return *out = value, SUCCESS; }
template <class T> Result create(T **out, T *object) { return ++handles, give(out, object); }
template <class T> Result destroy(T *object) { return --handles, delete object, SUCCESS; }
Result known(int device) { return device >= 0 && device < device_count ? SUCCESS : INVALID_DEVICE; }

}  // namespace

#define TRY(call) \
    if (Result result = call) return result
#define MAY_FAIL(failure) TRY(attempt(__func__, failure))

extern "C" {

void simulator_configure(int new_arch, int new_shared_bytes, int devices, size_t memory_bytes) {
    arch = new_arch;
    shared_bytes = new_shared_bytes;
    device_count = std::min(devices, MAX_DEVICES);
    capacity_bytes = memory_bytes;
    for (Context &context : contexts) context.stack_bytes = 0;
    sticky = SUCCESS;
    failing_call = SIZE_MAX;
    wddm = {};
    detaches_graphs = false;
    clock_khz = 1'500'000;
    card_name = "Simulated sm_" + std::to_string(arch);
}

void simulator_detach_graphs() { detaches_graphs = true; }

void simulator_describe(const char *name, int new_clock_khz) {
    card_name = name, clock_khz = new_clock_khz;
}

void simulator_play_windows(size_t pin_limit_bytes, size_t others_bytes, double tensor_flops_per_s) {
    wddm = {true, pin_limit_bytes, others_bytes, tensor_flops_per_s};
}

// The shortest time for which a graph has been held since the last call.
double simulator_shortest_hold() { return std::exchange(shortest_hold_s, 1e9); }

// What all programs have allocated on the first card. Any more than its capacity has spilled.
size_t simulator_wanted_bytes() { return contexts[0].used_bytes + wddm.others_bytes; }

void simulator_fail(size_t call, bool sticks) {
    std::lock_guard lock(tables);
    calls.clear();
    failing_call = call;
    failure_sticks = sticks;
}

const char *simulator_call(size_t index) {
    std::lock_guard lock(tables);
    return index < calls.size() ? calls[index] : nullptr;
}

void simulator_held(size_t *device_bytes, size_t *pinned_bytes, size_t *handle_count) {
    std::lock_guard lock(tables);
    *device_bytes = *pinned_bytes = 0;
    for (auto &[address, region] : allocations) *device_bytes += region.bytes;
    for (auto &[address, region] : registrations) *pinned_bytes += region.bytes;
    *handle_count = handles;
}

Result cuInit(unsigned) { return SUCCESS; }
Result cuDriverGetVersion(int *version) { return give(version, 13000); }

Result cuGetErrorName(int error, const char **name) {
    return ERROR_NAMES.count(error) ? give(name, ERROR_NAMES.at(error)) : INVALID_VALUE;
}

Result cuGetErrorString(int error, const char **text) {
    if (error == LAUNCH_FAILED) return give(text, fault.c_str());
    if (error && error == refusal.first) return give(text, refusal.second.c_str());
    return cuGetErrorName(error, text);
}

Result cuDeviceGetCount(int *count) { return give(count, device_count); }
Result cuDeviceGet(int *device, int ordinal) { return give(device, ordinal), known(ordinal); }

Result cuDeviceGetName(char *name, int bytes, int device) {
    return snprintf(name, bytes, "%s", card_name.c_str()), known(device);
}

Result cuDeviceGetUuid_v2(char *uuid, int device) {
    return memset(uuid, 0x50 + device, 16), known(device);
}

Result cuDeviceGetPCIBusId(char *id, int bytes, int device) {
    return snprintf(id, bytes, "FFFF:%02X:00.0", device), known(device);
}

Result cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { CLOCK_KHZ = 13, MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_OPT_IN = 97 };
    TRY(known(device));
    switch (attribute) {
    case CLOCK_KHZ: return give(value, clock_khz);
    case MULTIPROCESSORS: return give(value, 4);
    case MAJOR: return give(value, arch / 10);
    case MINOR: return give(value, arch % 10);
    case SHARED_OPT_IN: return give(value, shared_bytes);
    default: return refuse(INVALID_VALUE, "the simulator lacks this device attribute");
    }
}

Result cuDevicePrimaryCtxRetain(Context **context, int device) {
    TRY(known(device));
    return give(context, &contexts[device]);
}

Result cuDevicePrimaryCtxRelease_v2(int device) { return known(device); }
Result cuCtxSetCurrent(Context *context) { return give(&current, context); }

Result cuCtxGetLimit(size_t *bytes, int) {
    TRY(ready());
    return give(bytes, current->stack_bytes);
}

Result cuCtxSetLimit(int, size_t bytes) {
    TRY(ready());
    if (bytes > current->stack_bytes) MAY_FAIL(OUT_OF_MEMORY);
    return give(&current->stack_bytes, bytes);
}

Result cuCtxSynchronize() {
    TRY(flush());
    return ready();
}

Result cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    TRY(ready());
    std::lock_guard lock(tables);
    *total_bytes = capacity_bytes;
    return give(free_bytes, capacity_bytes - std::min(capacity_bytes, current->used_bytes));
}

// An allocation ends as close to its rear guard as its alignment allows.
Result cuMemAlloc_v2(char **address, size_t bytes) {
    MAY_FAIL(OUT_OF_MEMORY);
    TRY(ready());
    if (!bytes) return INVALID_VALUE;
    std::lock_guard lock(tables);
    bool fits = bytes <= capacity_bytes && current->used_bytes <= capacity_bytes - bytes;
    if (!fits && !wddm.playing) return OUT_OF_MEMORY;
    size_t open_bytes = round_up(bytes, PAGE_BYTES);
    void *mapping = mmap(nullptr, open_bytes + 2 * GUARD_BYTES, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return OUT_OF_MEMORY;
    char *open = (char *)mapping + GUARD_BYTES;
    mprotect(open, open_bytes, PROT_READ | PROT_WRITE);
    if (bytes <= GARBAGE_LIMIT_BYTES) memset(open, 0xff, open_bytes);
    *address = open + open_bytes - round_up(bytes, ALIGN_BYTES);
    allocations[*address] = {bytes, current};
    current->used_bytes += bytes;
    return SUCCESS;
}

Result cuMemFree_v2(char *address) {
    std::lock_guard lock(tables);
    auto found = allocations.find(address);
    if (found == allocations.end()) return refuse(INVALID_VALUE, "freed what is not allocated");
    auto [bytes, owner, mapped] = found->second;
    munmap(address - size_t(address) % PAGE_BYTES - GUARD_BYTES,
           round_up(bytes, PAGE_BYTES) + 2 * GUARD_BYTES);
    owner->used_bytes -= bytes;
    allocations.erase(found);
    return SUCCESS;
}

Result cuMemHostRegister_v2(char *address, size_t bytes, unsigned) {
    MAY_FAIL(OUT_OF_MEMORY);
    TRY(ready());
    if (!address || !bytes) return INVALID_VALUE;
    std::lock_guard lock(tables);
    if (overlapping(registrations, address, bytes) != registrations.end()) return ALREADY_REGISTERED;
    size_t pinned_bytes = bytes;
    for (auto &[start, region] : registrations) pinned_bytes += region.bytes;
    if (wddm.playing && pinned_bytes > wddm.pin_limit_bytes) return OUT_OF_MEMORY;
    char *mapped = wddm.playing ? windows::map_again(address, round_up(bytes, PAGE_BYTES)) : nullptr;
    registrations[address] = {bytes, current, mapped};
    return SUCCESS;
}

Result cuMemHostUnregister(char *address) {
    flush();
    std::lock_guard lock(tables);
    auto pinned = registrations.extract(address);
    if (pinned && pinned.mapped().mapped) munmap(pinned.mapped().mapped, pinned.mapped().bytes);
    return pinned ? SUCCESS : NOT_REGISTERED;
}

Result cuMemHostGetDevicePointer_v2(char **mapped, char *address, unsigned) {
    MAY_FAIL(UNKNOWN);
    TRY(ready());
    std::lock_guard lock(tables);
    auto found = overlapping(registrations, address, 1);
    if (found == registrations.end()) return INVALID_VALUE;
    char *start = found->second.mapped ? found->second.mapped : found->first;
    return give(mapped, start + (address - found->first));
}

Result cuMemcpyHtoDAsync_v2(char *to, const char *from, size_t bytes, Stream *stream) {
    MAY_FAIL(UNKNOWN);
    return copy(to, from, bytes, stream, true, false);
}

Result cuMemcpyDtoHAsync_v2(char *to, const char *from, size_t bytes, Stream *stream) {
    MAY_FAIL(UNKNOWN);
    return copy(to, from, bytes, stream, false, true);
}

Result cuMemcpyDtoDAsync_v2(char *to, const char *from, size_t bytes, Stream *stream) {
    MAY_FAIL(UNKNOWN);
    return copy(to, from, bytes, stream, true, true);
}

Result cuStreamCreate(Stream **stream, unsigned) {
    MAY_FAIL(OUT_OF_MEMORY);
    TRY(ready());
    return create(stream, new Stream);
}

Result cuStreamDestroy_v2(Stream *stream) { return destroy(stream); }

Result cuStreamSynchronize(Stream *stream) {
    MAY_FAIL(UNKNOWN);
    TRY(flush(stream));
    if (stream && stream->running.valid()) TRY(stream->running.get());
    return idle(stream);
}

Result cuStreamQuery(Stream *stream) {
    MAY_FAIL(UNKNOWN);
    TRY(flush(stream));
    TRY(idle(stream));
    bool detached = stream && stream->running.valid();
    bool busy = detached && stream->running.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
    return busy ? NOT_READY : SUCCESS;
}

Result cuStreamWaitEvent(Stream *stream, Event *, unsigned) {
    MAY_FAIL(UNKNOWN);
    return idle(stream);
}

Result cuStreamWaitValue32_v2(Stream *stream, std::atomic<uint32_t> *word, uint32_t value, unsigned) {
    MAY_FAIL(UNKNOWN);
    TRY(ready());
    return submit(stream, [=] {
        while (*word != value) std::this_thread::yield();
        return SUCCESS;
    });
}

Result cuEventCreate(Event **event, unsigned flags) {
    MAY_FAIL(OUT_OF_MEMORY);
    TRY(ready());
    return create(event, new Event{flags, {}});
}

Result cuEventDestroy_v2(Event *event) { return destroy(event); }
Result cuEventQuery(Event *) { return flush(), sticky; }
Result cuEventSynchronize(Event *) { return flush(), sticky; }

Result cuEventRecord(Event *event, Stream *stream) {
    MAY_FAIL(UNKNOWN);
    TRY(idle(stream));
    return give(&event->recorded, Clock::now());
}

Result cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    for (Event *event : {start, end})
        if (event->flags & EVENT_DISABLE_TIMING || event->recorded == Clock::time_point{})
            return INVALID_HANDLE;
    std::chrono::duration<float, std::milli> elapsed = end->recorded - start->recorded;
    return give(milliseconds, elapsed.count());
}

// Libraries stay loaded, since tests load the same ones again and again.
Result cuModuleLoadData(Module **module, const char *path) {
    MAY_FAIL(OUT_OF_MEMORY);
    TRY(ready());
    if (*path != '/') return refuse(INVALID_IMAGE, "a module must come from simulator.compile_units");
    void *library = dlopen(path, RTLD_NOW);
    if (!library) return refuse(INVALID_IMAGE, dlerror());
    bool fences = dlsym(library, "simulator_fence");
    std::lock_guard lock(tables);
    handles += !fences || !fencing_libraries.insert({current, library}).second;
    return give(module, new Module{library, current, fences, {}});
}

Result cuModuleUnload(Module *module) { return handles += module->fences, destroy(module); }

Result cuModuleGetFunction(Function **function, Module *module, const char *name) {
    auto kernel = (simulator::Kernel *)dlsym(module->library, (std::string("kernel_") + name).c_str());
    if (!kernel) return refuse(NOT_FOUND, dlerror());
    std::lock_guard lock(tables);
    return give(function, &module->functions.insert({name, {kernel, module->owner}}).first->second);
}

Result cuFuncGetAttribute(int *value, int attribute, Function *) {
    enum { LOCAL_BYTES = 3 };
    return attribute == LOCAL_BYTES ? give(value, STACK_BYTES) : INVALID_VALUE;
}

Result cuFuncSetAttribute(Function *function, int attribute, int value) {
    enum { MAX_DYNAMIC_SHARED = 8, SHARED_CARVEOUT = 9 };
    if (attribute == SHARED_CARVEOUT) return SUCCESS;
    if (attribute != MAX_DYNAMIC_SHARED || value < 0 || value > shared_bytes) return INVALID_VALUE;
    function->dynamic_limit_bytes = value;
    function->total_limit_bytes = shared_bytes;
    return SUCCESS;
}

Result cuLaunchKernelEx(const LaunchConfig *config, Function *function, void **separate, void **extra) {
    enum { BUFFER_POINTER = 1, BUFFER_SIZE = 2 };
    MAY_FAIL(UNKNOWN);
    TRY(ready());
    if (function->owner != current) return refuse(INVALID_HANDLE, "a kernel of another context");
    if (current->stack_bytes < STACK_BYTES) TRY(cuCtxSetLimit(0, STACK_BYTES));
    if (config->block.y != 1 || config->block.z != 1)
        return refuse(INVALID_VALUE, "the simulator's blocks have one dimension");
    simulator::Launch launch = {function->kernel,
                                config->grid,
                                config->block.x,
                                config->shared_bytes,
                                function->dynamic_limit_bytes,
                                function->total_limit_bytes};
    if (separate) launch.params = *separate, launch.params_bytes = launch.kernel->params_bytes;
    for (; extra && *extra; extra += 2) {
        if (size_t(extra[0]) == BUFFER_POINTER) launch.params = extra[1];
        if (size_t(extra[0]) == BUFFER_SIZE) launch.params_bytes = *(size_t *)extra[1];
    }
    if (const char *cause = simulator::check(launch)) return refuse(INVALID_VALUE, cause);
    std::vector<char> params((char *)launch.params, (char *)launch.params + launch.params_bytes);
    if (wddm.playing && names_host_address(params.data(), params.size()))
        return refuse(INVALID_VALUE, "a kernel is given the host's address of pinned memory");
    return submit(config->stream, [launch, params]() mutable {
        launch.params = params.data();
        const char *cause = simulator::run(launch);
        if (!cause) return SUCCESS;
        std::lock_guard lock(tables);
        if (!sticky) fault = cause;
        return sticky = refuse(LAUNCH_FAILED, cause);
    });
}

Result cuStreamBeginCapture_v2(Stream *stream, int) {
    MAY_FAIL(UNKNOWN);
    TRY(idle(stream));
    if (!stream) return CAPTURE_UNSUPPORTED;
    stream->capture = std::make_unique<Graph>();
    return SUCCESS;
}

Result cuStreamEndCapture(Stream *stream, Graph **graph) {
    return capturing(stream) ? create(graph, stream->capture.release()) : ILLEGAL_STATE;
}

Result cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, unsigned long long) {
    MAY_FAIL(OUT_OF_MEMORY);
    TRY(ready());
    return create(executable, new Graph(*graph));
}

Result cuGraphUpload(Graph *, Stream *stream) {
    MAY_FAIL(OUT_OF_MEMORY);
    return idle(stream);
}

Result cuGraphLaunch(Graph *executable, Stream *stream) {
    MAY_FAIL(UNKNOWN);
    TRY(idle(stream));
    auto work = [=] {
        if (!detaches_graphs) return run_graph(executable);
        stream->running = std::async(std::launch::async, run_graph, executable);
        return SUCCESS;
    };
    return submit(stream, work, true);
}

Result cuGraphDestroy(Graph *graph) { return destroy(graph); }
Result cuGraphExecDestroy(Graph *executable) { return destroy(executable); }

}  // extern "C"
