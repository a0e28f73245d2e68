//! Every system call that differs between platforms.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use memmap2::{Advice, Mmap, MmapOptions, MmapRaw};

use crate::kernels::Addr;
use crate::{Error, Result};

pub const PAGE_BYTES: usize = 4096;

/// Zeroed, page-aligned host memory, which costs nothing until it is touched.
pub struct HostMemory(MmapRaw);

impl HostMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapOptions::new().len(bytes.max(1).next_multiple_of(PAGE_BYTES)).map_anon();
        let map = map.map_err(|error| {
            let mib = bytes >> 20;
            Error::OutOfMemory(format!("the host refused {mib} MiB ({error}); free some memory"))
        })?;
        // Only advice: without huge pages, touching and pinning are slower but still work.
        let _ = map.advise(Advice::HugePage);
        Ok(Self(map.into()))
    }

    pub fn addr(&self) -> Addr {
        self.0.as_mut_ptr() as Addr
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }
}

pub fn map_file(file: &File) -> io::Result<Mmap> {
    // SAFETY: the mapping is only read, as plain bytes. A model must not be rewritten while it runs.
    unsafe { Mmap::map(file) }
}

pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(out, offset)
}

/// Lets the system reuse the memory that caches this part of a file.
pub fn drop_cached(file: &File, offset: u64, bytes: usize) {
    // SAFETY: the call only takes integers, and the descriptor is open.
    unsafe {
        libc::posix_fadvise(file.as_raw_fd(), offset as _, bytes as _, libc::POSIX_FADV_DONTNEED);
    }
}
