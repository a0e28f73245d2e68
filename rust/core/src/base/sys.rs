//! Every system call that differs between platforms. `tests/test_layers.py` keeps them here.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::{Addr, Error, Memory, Result, slice_mut};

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

/// Opens a file for reads that bypass the system's file cache. Not every file system has them.
pub fn open_direct(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(path)
}

/// Direct reads take whole pages of the file into whole pages of memory, and experts are not aligned
/// so. They therefore pass through this.
pub struct DirectBuffer(HostMemory);

impl DirectBuffer {
    pub const BYTES: usize = 1 << 20;

    pub fn new() -> Result<Self> {
        HostMemory::new(Self::BYTES + 2 * PAGE_BYTES).map(Self)
    }

    pub fn read_at(&mut self, file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
        for (part, offset) in out.chunks_mut(Self::BYTES).zip((offset..).step_by(Self::BYTES)) {
            let skipped = offset as usize % PAGE_BYTES;
            let (start, end, mut done) = (offset - skipped as u64, skipped + part.len(), 0);
            // SAFETY: the memory is this buffer's own, and has room for a part and both its ends.
            let pages = unsafe { slice_mut(self.0.addr(), end.next_multiple_of(PAGE_BYTES)) };
            while done < end {
                // After a short read, the next one starts at a whole page again.
                let from = done / PAGE_BYTES * PAGE_BYTES;
                match file.read_at(&mut pages[from..], start + from as u64) {
                    Ok(count) if from + count <= done => {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                    Ok(count) => done = from + count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
            part.copy_from_slice(&pages[skipped..end]);
        }
        Ok(())
    }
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
