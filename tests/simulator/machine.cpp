// Runs blocks one after another, and the threads of a block as fibers.
//
// A warp runs as far as it can before the next one starts, and the order of warps reverses at each
// barrier and from block to block, so that a missing barrier gives a wrong result.
#include "machine.h"

#include <link.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <vector>

uint3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" void switch_stack(void **save, void *load);
asm(R"(
    .pushsection .text
    .hidden switch_stack
    .globl switch_stack
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace simulator {

unsigned char *dynamic_shared;
bool awaited_previous;

namespace {

constexpr size_t PAGE_BYTES = 4096, STACK_BYTES = 256 << 10, SHARED_BYTES = 256 << 10;
constexpr unsigned MAX_THREADS = 1024, SAVED_REGISTERS = 6;
constexpr unsigned char GARBAGE = 0xff;  // NaN as a half and as a float
constexpr auto SPIN_LIMIT = std::chrono::seconds(120);
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
using Clock = std::chrono::steady_clock;

struct Copy {
    void *target;
    unsigned group, size;
    unsigned char bytes[16];
};

struct Warp {
    unsigned alive, runnable, meeting, paused;
    unsigned masks[32];
    Collective collectives[32];
    void *slots[32];
};

std::mutex one_at_a_time;
const Launch *launch;
unsigned char *stacks, *shared_end, *static_shared;
size_t static_bytes;
void *stack_pointers[MAX_THREADS], *host_stack;
std::vector<Copy> copies[MAX_THREADS];
unsigned committed[MAX_THREADS];
Warp warps[MAX_THREADS / 32];
unsigned warp_count, live_threads;
bool backwards;
Tally arrived, released;
Clock::time_point block_start;
sigjmp_buf escape;
struct sigaction outer_handlers[NSIG];
thread_local bool running;
thread_local char message[1024];

unsigned lowest(unsigned mask) { return __builtin_ctz(mask); }

unsigned next_thread() {
    for (;;) {
        unsigned w = threadIdx.x / 32;
        for (unsigned tried = 0; tried < warp_count; tried++) {
            if (unsigned lanes = warps[w].runnable)
                return w * 32 + (backwards ? 31 - __builtin_clz(lanes) : lowest(lanes));
            w = (w + (backwards ? warp_count - 1 : 1)) % warp_count;
        }
        unsigned woken = 0;
        for (w = 0; w < warp_count; w++) {
            woken |= warps[w].runnable = warps[w].paused;
            warps[w].paused = 0;
        }
        if (!woken) fail("deadlock: all live threads wait, at different barriers or collectives");
        if (Clock::now() - block_start > SPIN_LIMIT) fail("spins on a flag that nobody sets");
        sched_yield();
    }
}

// Stops the current thread until something makes it runnable again.
void suspend() {
    unsigned self = threadIdx.x;
    warps[self / 32].runnable &= ~(1u << self % 32);
    threadIdx.x = next_thread();
    if (threadIdx.x != self) switch_stack(&stack_pointers[self], stack_pointers[threadIdx.x]);
}

// Completes the collective at which `lane` waits, if all its partners are there too.
bool complete(Warp &warp, unsigned lane) {
    unsigned lanes = warp.masks[lane] & warp.alive;
    if (lanes & ~warp.meeting) return false;
    for (unsigned rest = lanes; rest; rest &= rest - 1)
        if (warp.masks[lowest(rest)] != warp.masks[lane] ||
            warp.collectives[lowest(rest)] != warp.collectives[lane])
            return false;
    warp.collectives[lane](warp.slots, lanes);
    warp.meeting &= ~lanes;
    warp.runnable |= lanes;
    return true;
}

void release_barrier() {
    released = arrived;
    arrived = {};
    backwards = !backwards;
    for (unsigned w = 0; w < warp_count; w++) warps[w].runnable = warps[w].alive;
}

// As on the card, barriers and collectives do not wait for threads that have returned.
void thread_main() {
    launch->kernel->body(launch->params);
    Warp &warp = warps[threadIdx.x / 32];
    warp.alive &= ~(1u << threadIdx.x % 32);
    if (--live_threads == 0) switch_stack(&stack_pointers[threadIdx.x], host_stack);
    for (unsigned rest = warp.meeting; rest; rest &= (rest - 1) & warp.meeting)
        complete(warp, lowest(rest));
    if (arrived.threads == live_threads) release_barrier();
    suspend();
}

size_t written_bytes(const unsigned char *begin, const unsigned char *end) {
    return end - begin - std::count(begin, end, GARBAGE);
}

void run_block(size_t ordinal) {
    memset(dynamic_shared, GARBAGE, shared_end - dynamic_shared);
    memset(static_shared, GARBAGE, static_bytes);
    live_threads = launch->threads;
    warp_count = (live_threads + 31) / 32;
    for (unsigned w = 0; w < warp_count; w++) {
        unsigned lanes = std::min(32u, live_threads - 32 * w);
        warps[w].alive = warps[w].runnable = ~0u >> (32 - lanes);
        warps[w].meeting = warps[w].paused = 0;
    }
    for (unsigned t = 0; t < live_threads; t++) {
        // Staggered, or all stack tops would share one cache set.
        void **top = (void **)(stacks + (t + 1) * STACK_BYTES - t % 64 * 320) - 2;
        *top = (void *)thread_main;
        stack_pointers[t] = top - SAVED_REGISTERS;
        copies[t].clear();
        committed[t] = 0;
    }
    arrived = {};
    awaited_previous = false;
    backwards = ordinal % 2;
    block_start = Clock::now();
    threadIdx = {backwards ? live_threads - 1 : 0, 0, 0};
    switch_stack(&host_stack, stack_pointers[threadIdx.x]);

    if (!awaited_previous) fail("the block never called await_previous_kernel()");
    if (written_bytes(dynamic_shared + launch->shared_bytes, shared_end))
        fail("the block wrote past its dynamic shared memory");
    if (ordinal > 0) return;
    // The module's kernels share one block of variables, so only what was written counts. A card
    // wants room for them beside all that the attribute asks for, whatever the launch uses.
    bool opted_in = launch->total_limit_bytes > DEFAULT_SHARED_BYTES;
    size_t dynamic_bytes = opted_in ? launch->dynamic_limit_bytes : launch->shared_bytes;
    size_t used_bytes = written_bytes(static_shared, static_shared + static_bytes);
    if (used_bytes + dynamic_bytes > launch->total_limit_bytes)
        fail("static shared memory leaves too little for the dynamic size asked for");
}

void on_signal(int number, siginfo_t *info, void *context) {
    if (!running) {
        // Another thread's fault. It happens again on return, and meets the outer handler.
        sigaction(number, &outer_handlers[number], nullptr);
        return;
    }
    char what[96] = "misaligned access or index out of bounds";
    if (number == SIGFPE) strcpy(what, "integer division by zero");
    if (number == SIGSEGV || number == SIGBUS)
        snprintf(what, sizeof what, "illegal address %p%s", info->si_addr,
                 size_t((unsigned char *)info->si_addr - shared_end) < SHARED_BYTES
                     ? ", past the dynamic shared memory"
                     : "");
    fail(what, (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] + 1);
}

unsigned char *reserve(size_t bytes) {
    return (unsigned char *)mmap(nullptr, bytes, PROT_NONE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void map_memory() {
    stacks = reserve(MAX_THREADS * STACK_BYTES);
    for (unsigned t = 0; t < MAX_THREADS; t++)
        mprotect(stacks + t * STACK_BYTES + PAGE_BYTES, STACK_BYTES - PAGE_BYTES,
                 PROT_READ | PROT_WRITE);
    shared_end = reserve(2 * SHARED_BYTES) + SHARED_BYTES;
    mprotect(shared_end - SHARED_BYTES, SHARED_BYTES, PROT_READ | PROT_WRITE);
}

int find_static_shared(dl_phdr_info *module, size_t, void *inside) {
    for (int i = 0; i < module->dlpi_phnum; i++) {
        const auto &header = module->dlpi_phdr[i];
        if (header.p_type != PT_TLS) continue;
        static_shared = (unsigned char *)module->dlpi_tls_data;
        static_bytes = header.p_memsz;
        return size_t((unsigned char *)inside - static_shared) < static_bytes;
    }
    return 0;
}

}  // namespace

// `code` is a return address: one past the instruction at fault.
void fail(const char *what, const void *code) {
    int length = snprintf(message, sizeof message, "%s, block (%u, %u, %u), thread %u: %s",
                          launch->kernel->name, blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x,
                          what);
    Dl_info module;
    if (code && dladdr(code, &module))
        snprintf(message + length, sizeof message - length, " at %s+%#zx", module.dli_fname,
                 size_t((char *)code - 1 - (char *)module.dli_fbase));
    siglongjmp(escape, 1);
}

const char *check(const Launch &l) {
    auto refuse = [&](const char *what, size_t given, size_t limit) {
        snprintf(message, sizeof message, "%s: %zu %s, where the kernel takes %zu", l.kernel->name,
                 given, what, limit);
        return message;
    };
    auto outside = [](unsigned count, unsigned limit) { return count == 0 || count > limit; };
    unsigned threads = std::min(MAX_THREADS, l.kernel->max_threads);
    if (outside(l.threads, threads)) return refuse("threads", l.threads, threads);
    if (outside(l.grid.x, 0x7fffffff)) return refuse("blocks in x", l.grid.x, 0x7fffffff);
    if (outside(l.grid.y, 65535)) return refuse("blocks in y", l.grid.y, 65535);
    if (outside(l.grid.z, 65535)) return refuse("blocks in z", l.grid.z, 65535);
    if (l.shared_bytes > l.dynamic_limit_bytes)
        return refuse("bytes of shared memory", l.shared_bytes, l.dynamic_limit_bytes);
    if (l.params_bytes != l.kernel->params_bytes)
        return refuse("bytes of parameters", l.params_bytes, l.kernel->params_bytes);
    return nullptr;
}

const char *run(const Launch &l) {
    if (check(l)) return message;
    std::lock_guard lock(one_at_a_time);
    if (!stacks) map_memory();
    launch = &l;
    gridDim = l.grid;
    blockDim = {l.threads, 1, 1};
    dynamic_shared = shared_end - (l.shared_bytes + 127) / 128 * 128;
    dl_iterate_phdr(find_static_shared, l.kernel->static_shared());

    struct sigaction handler = {};
    handler.sa_sigaction = on_signal;
    handler.sa_flags = SA_SIGINFO;
    message[0] = 0;
    running = true;
    for (int number : SIGNALS) sigaction(number, &handler, &outer_handlers[number]);
    if (sigsetjmp(escape, 1) == 0) {
        size_t ordinal = 0;
        for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
            for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
                for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block(ordinal++);
    }
    for (int number : SIGNALS) sigaction(number, &outer_handlers[number], nullptr);
    running = false;
    return message[0] ? message : nullptr;
}

void meet(unsigned mask, Collective collective, void *slot) {
    Warp &warp = warps[threadIdx.x / 32];
    unsigned lane = threadIdx.x % 32;
    if (!(mask >> lane & 1)) fail("the lane is not in the mask of its collective");
    warp.masks[lane] = mask;
    warp.collectives[lane] = collective;
    warp.slots[lane] = slot;
    warp.meeting |= 1u << lane;
    if (!complete(warp, lane)) suspend();
}

Tally barrier(bool vote) {
    arrived.votes += vote;
    if (++arrived.threads == live_threads) release_barrier();
    else suspend();
    return released;
}

void pause() {
    warps[threadIdx.x / 32].paused |= 1u << threadIdx.x % 32;
    suspend();
}

void require_shared_row(const void *row, const char *fault, const void *code) {
    auto within = [&](const unsigned char *begin, size_t bytes) {
        return row >= begin && (const unsigned char *)row + 16 <= begin + bytes;
    };
    bool shared = within(dynamic_shared, launch->shared_bytes) || within(static_shared, static_bytes);
    if (!shared || size_t(row) % 16) fail(fault, code);
}

// Until the copy lands its target holds garbage, since the card may write it at any moment.
void copy_async(void *shared, const void *global, unsigned bytes, bool valid) {
    const void *code = __builtin_return_address(0);
    const char *fault = "the target of copy_async is misaligned or not shared";
    if (size_t(shared) % bytes) fail(fault, code);
    require_shared_row((char *)shared - size_t(shared) % 16, fault, code);
    if (valid && size_t(global) % bytes) fail("the source of copy_async is misaligned", code);
    Copy copy = {shared, committed[threadIdx.x], bytes, {}};
    if (valid) memcpy(copy.bytes, global, bytes);
    memset(shared, GARBAGE, bytes);
    copies[threadIdx.x].push_back(copy);
}

void commit_copies() { committed[threadIdx.x]++; }

void await_copies(unsigned pending) {
    auto &queue = copies[threadIdx.x];
    auto copy = queue.begin();
    for (; copy != queue.end() && copy->group + pending < committed[threadIdx.x]; ++copy)
        memcpy(copy->target, copy->bytes, copy->size);
    queue.erase(queue.begin(), copy);
}

// A hundred times slow, so that timeouts meant for a card do not fire here.
unsigned long long nanoseconds() {
    return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count() / 100;
}

}  // namespace simulator

extern "C" const char *simulator_run(const simulator::Launch *launch) {
    return simulator::run(*launch);
}
