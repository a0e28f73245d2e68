//! Every system call that differs between platforms. `tests/test_layers.py` keeps them here.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::{Addr, Error, Memory, Result};

pub const PAGE_BYTES: usize = 4096;

/// Zeroed, page-aligned host memory, which costs nothing until it is touched.
pub struct HostMemory(MmapRaw);

impl HostMemory {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapOptions::new().len(bytes.max(1).next_multiple_of(PAGE_BYTES)).map_anon();
        let map = map.map_err(|error| {
            let cause = format!("the host refused {} MiB ({error})", bytes >> 20);
            Error::out_of(Memory::Host, cause, "free some memory")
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

pub fn read_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    file.read_exact_at(out, offset)
}

/// When some bytes of a file will be read.
#[derive(Clone, Copy)]
pub enum Reading {
    Soon,
    /// The system may reuse the memory that caches them.
    Never,
}

/// The system is free to take no notice.
pub fn advise(file: &File, bytes: Range<u64>, reading: Reading) {
    let advice = match reading {
        Reading::Soon => libc::POSIX_FADV_WILLNEED,
        Reading::Never => libc::POSIX_FADV_DONTNEED,
    };
    let (offset, count) = (bytes.start as _, (bytes.end - bytes.start) as _);
    // SAFETY: the call only takes integers, and the descriptor is open.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), offset, count, advice) };
}
