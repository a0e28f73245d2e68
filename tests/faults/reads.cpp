// Preloaded, to spoil one of the reads that are large enough to be of an expert.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

enum Fault { NONE, FAILS, ENDS, SHORT, STALLS };

extern "C" {

std::atomic<int> reads_fault;
int reads_stall_ms;

ssize_t pread64(int file, void *to, size_t bytes, off64_t offset) {
    static const auto real = (decltype(&pread64))dlsym(RTLD_NEXT, "pread64");
    switch (bytes > 16384 ? reads_fault.exchange(NONE) : NONE) {
    case FAILS: return errno = EIO, -1;
    case ENDS: return 0;
    case SHORT: return real(file, to, 8192, offset) - 100;
    case STALLS: usleep(1000 * reads_stall_ms);
    }
    return real(file, to, bytes, offset);
}

}
