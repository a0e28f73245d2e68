// Preloaded, to spoil one of the reads that are large enough to be of an expert. From another
// process, a file at $READS_FAIL makes all of them fail, and one at $READS_FAIL_ONCE the next.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>

enum Fault { NONE, FAILS, ENDS, SHORT, STALLS };

extern "C" {

std::atomic<int> reads_fault;
int reads_stall_ms;

ssize_t pread64(int file, void *to, size_t bytes, off64_t offset) {
    static const auto real = (decltype(&pread64))dlsym(RTLD_NEXT, "pread64");
    static const char *always = getenv("READS_FAIL"), *once = getenv("READS_FAIL_ONCE");
    if (bytes > 16384 && always && (!access(always, F_OK) || !unlink(once)))
        return errno = EIO, -1;
    switch (bytes > 16384 ? reads_fault.exchange(NONE) : NONE) {
    case FAILS: return errno = EIO, -1;
    case ENDS: return 0;
    case SHORT: return real(file, to, 8192, offset) - 100;
    case STALLS: usleep(1000 * reads_stall_ms);
    }
    return real(file, to, bytes, offset);
}

}
