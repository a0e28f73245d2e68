//! Measures a GPU's memory and link with plain copies, which need no compiled kernel.

use std::time::Instant;

use super::driver::{Card, call};
use super::{Cuda, Device, Stream};
use crate::Result;
use crate::base::sys::HostMemory;
use crate::kernels::slice_mut;

/// Well past any card's cache.
const VRAM_SAMPLE_BYTES: usize = 256 << 20;
const LINK_SAMPLE_BYTES: usize = 64 << 20;

#[derive(serde::Serialize)]
pub struct GpuRates {
    pub bandwidth_gbs: f64,
    pub link_gbs: f64,
    pub pageable_link_gbs: f64,
}

/// The best of a few tries, since an idle card and its link take a moment to reach full speed.
fn best_gbs(bytes: usize, tries: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..tries).try_fold(0.0, |best: f64, _| {
        let start = Instant::now();
        work()?;
        Ok(best.max(bytes as f64 / start.elapsed().as_secs_f64() / 1e9))
    })
}

pub fn measure(ordinal: usize) -> Result<GpuRates> {
    let card = Card::open(ordinal)?;
    let facts = card.facts()?;
    let half = VRAM_SAMPLE_BYTES.min(facts.free_bytes / 4);
    let host = HostMemory::new(LINK_SAMPLE_BYTES.min(half))?;
    let mut device = Cuda::new(card, facts.gpu, 2 * half, Vec::new())?;
    let (pool, stream) = (device.pool(), device.stream(Stream::Copy)?);

    const COPIES: usize = 8;
    let bandwidth_gbs = best_gbs(COPIES * 2 * half, 8, || {
        for _ in 0..COPIES {
            call!(cuMemcpyDtoDAsync_v2(pool, pool + half as u64, half, stream))?;
        }
        device.finish(Stream::Copy)
    })?;

    // SAFETY: the memory is ours alone. Untouched pages would all be the same page of zeros.
    unsafe { slice_mut::<u8>(host.addr(), host.bytes()).fill(1) };
    let link = |device: &mut Cuda, tries| {
        best_gbs(host.bytes(), tries, || {
            device.upload(Stream::Copy, pool, host.addr(), host.bytes())?;
            device.finish(Stream::Copy)
        })
    };
    let pageable_link_gbs = link(&mut device, 3)?;
    device.pin(host.addr(), host.bytes());
    Ok(GpuRates { bandwidth_gbs, link_gbs: link(&mut device, 8)?, pageable_link_gbs })
}
