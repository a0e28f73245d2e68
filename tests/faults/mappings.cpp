// Preloaded into a process, this counts the mappings that orlop's extension makes, and refuses one.

#include <cerrno>
#include <cstddef>
#include <cstring>
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_extension(void *caller) {
    Dl_info info;
    return dladdr(caller, &info) && strstr(info.dli_fname, "orlop/_core");
}

extern "C" {

long mappings_asked, mappings_refused = -1, mappings_held;

void *mmap64(void *at, size_t bytes, int access, int flags, int file, off64_t offset) {
    // Rust's library maps a signal stack for each thread, and cannot do without it.
    if (is_extension(__builtin_return_address(0))) {
        if (!(flags & MAP_STACK) && __sync_fetch_and_add(&mappings_asked, 1) == mappings_refused)
            return errno = ENOMEM, MAP_FAILED;
        __sync_fetch_and_add(&mappings_held, 1);
    }
    return (void *)syscall(SYS_mmap, at, bytes, access, flags, file, offset);
}

void *mmap(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap64")));

int munmap(void *at, size_t bytes) {
    if (is_extension(__builtin_return_address(0))) __sync_fetch_and_sub(&mappings_held, 1);
    return syscall(SYS_munmap, at, bytes);
}
}
