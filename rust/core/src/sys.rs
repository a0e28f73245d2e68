//! Every system call that differs between platforms. `tests/test_layers.py` keeps them here.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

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

/// How some bytes of a mapping will be read.
#[derive(Clone, Copy)]
pub enum Reading {
    Scattered,
    Soon,
}

/// A file that can be read through system calls or, as a slice, through its mapping.
pub struct MappedFile {
    file: File,
    map: Mmap,
}

impl MappedFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        // SAFETY: the mapping is only read, as plain bytes. A model must not be rewritten while it runs.
        let map = unsafe { Mmap::map(&file) }?;
        Ok(Self { file, map })
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(out, offset)
    }

    /// The system is free to take no notice.
    pub fn advise(&self, bytes: Range<usize>, reading: Reading) {
        let advice = match reading {
            Reading::Scattered => Advice::Random,
            Reading::Soon => Advice::WillNeed,
        };
        let _ = self.map.advise_range(advice, bytes.start, bytes.len());
    }

    /// Lets the system reuse the memory that caches this part of the file.
    pub fn drop_cached(&self, offset: u64, bytes: usize) {
        let descriptor = self.file.as_raw_fd();
        // SAFETY: the call only takes integers, and the descriptor is open.
        unsafe {
            libc::posix_fadvise(descriptor, offset as _, bytes as _, libc::POSIX_FADV_DONTNEED);
        }
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}
