//! Reads experts from the model's files while steps run, with many reads in flight.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::blocks::ExpertLayer;
use crate::Result;
use crate::base::sys::{self, DirectBuffer};
use crate::base::{Addr, failure, lock};
use crate::model::weights::{Read, Weights};

/// A drive reaches its rate only with many reads in flight, and each thread has one.
const READERS: usize = 16;

/// A read that a step waits for queues behind at most this many that nothing waits for.
const MAX_BACKGROUND_READS: usize = 3;

const MAX_SPIN: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Needed,
    Background,
}

/// The reads of one expert: how many are left, and the first error.
#[derive(Clone)]
pub struct Pending(Arc<(Mutex<Progress>, Condvar)>);

type Progress = (usize, Result<()>);

impl Pending {
    pub fn is_done(&self) -> bool {
        lock(&self.0.0).0 == 0
    }

    /// A short wait never leaves the core, since waking up would take as long as the read.
    pub fn wait(&self) -> Result<()> {
        let start = Instant::now();
        while !self.is_done() && start.elapsed() < MAX_SPIN {
            thread::yield_now();
        }
        let state = self.0.1.wait_while(lock(&self.0.0), |(left, _)| *left > 0);
        state.map_or_else(|poisoned| poisoned.get_ref().1.clone(), |state| state.1.clone())
    }

    fn report(&self, outcome: Result<()>) {
        let mut state = lock(&self.0.0);
        *state = (state.0 - 1, state.1.clone().and(outcome));
        if state.0 == 0 {
            self.0.1.notify_all();
        }
    }
}

struct Queue {
    /// By urgency.
    reads: [VecDeque<(Read, Pending)>; 2],
    in_background: usize,
    /// When an emulated drive will have finished all that it has started.
    busy_until: Instant,
    closed: bool,
}

struct Shared {
    weights: Arc<Weights>,
    paced_gbs: Option<f64>,
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Shared {
    fn serve(&self, mut buffer: DirectBuffer) {
        let mut queue = lock(&self.queue);
        while !queue.closed {
            let background = queue.reads[0].is_empty();
            let allowed = !background || queue.in_background < MAX_BACKGROUND_READS;
            let Some((read, pending)) =
                allowed.then(|| queue.reads[background as usize].pop_front()).flatten()
            else {
                queue = self.changed.wait(queue).unwrap_or_else(|poisoned| poisoned.into_inner());
                continue;
            };
            let paced_s = self.paced_gbs.map_or(0.0, |gbs| read.bytes.len() as f64 / (gbs * 1e9));
            let end = queue.busy_until.max(Instant::now()) + Duration::from_secs_f64(paced_s);
            (queue.busy_until, queue.in_background) =
                (end, queue.in_background + background as usize);
            drop(queue);
            // SAFETY: the promise of `Drive::read`.
            let outcome = unsafe { self.weights.read_directly(&read, &mut buffer) };
            thread::sleep(end.saturating_duration_since(Instant::now()));
            pending.report(outcome);
            queue = lock(&self.queue);
            queue.in_background -= background as usize;
        }
    }
}

pub struct Drive {
    shared: Arc<Shared>,
    readers: Vec<JoinHandle<()>>,
}

impl Drive {
    /// With `paced_gbs` it plays a drive of that rate.
    pub fn start(weights: Arc<Weights>, paced_gbs: Option<f64>) -> Result<Self> {
        let queue = Queue {
            reads: Default::default(),
            in_background: 0,
            busy_until: Instant::now(),
            closed: false,
        };
        let shared =
            Shared { weights, paced_gbs, queue: Mutex::new(queue), changed: Condvar::new() };
        let mut drive = Self { shared: Arc::new(shared), readers: Vec::new() };
        for _ in 0..READERS {
            let (shared, buffer) = (drive.shared.clone(), DirectBuffer::new()?);
            drive.readers.push(thread::spawn(move || shared.serve(buffer)));
        }
        Ok(drive)
    }

    /// Starts reading an expert's block to `to`.
    ///
    /// # Safety
    /// That must be host memory that nothing else touches until the read is done or the drive dropped.
    pub unsafe fn read(
        &self,
        layer: &ExpertLayer,
        expert: usize,
        to: Addr,
        urgency: Urgency,
    ) -> Pending {
        let pending = Pending(Arc::new((Mutex::new((layer.parts.len(), Ok(()))), Condvar::new())));
        let reads = layer.reads(&self.shared.weights.program, expert, to);
        lock(&self.shared.queue).reads[urgency as usize]
            .extend(reads.map(|read| (read, pending.clone())));
        (0..layer.parts.len()).for_each(|_| self.shared.changed.notify_one());
        pending
    }
}

impl Drop for Drive {
    fn drop(&mut self) {
        lock(&self.shared.queue).closed = true;
        self.shared.changed.notify_all();
        self.readers.drain(..).for_each(|reader| drop(reader.join()));
    }
}

/// The rate in GB/s at which experts would come from this file, or zero if it is too small to tell.
pub fn measure(path: &Path) -> Result<f64> {
    const READ_BYTES: usize = 512 << 10;
    const DURATION: Duration = Duration::from_millis(500);
    let unreadable = |error| failure!(File, "cannot read {}: {error}", path.display(); "check the file and its disk");
    let file = sys::open_direct(path).or_else(|_| sys::open(path)).map_err(unreadable)?;
    let places = file.metadata().map_err(unreadable)?.len() / READ_BYTES as u64;
    if places < 4 * READERS as u64 {
        return Ok(0.0);
    }
    let start = Instant::now();
    let reader = || -> Result<usize> {
        let (mut buffer, mut out, mut bytes) = (DirectBuffer::new()?, vec![0; READ_BYTES], 0);
        while start.elapsed() < DURATION {
            let offset = fastrand::u64(..places) * READ_BYTES as u64;
            buffer.read_at(&file, offset, &mut out).map_err(unreadable)?;
            bytes += READ_BYTES;
        }
        Ok(bytes)
    };
    let bytes = thread::scope(|scope| {
        let readers: Vec<_> = (0..READERS).map(|_| scope.spawn(reader)).collect();
        readers.into_iter().flat_map(|reader| reader.join()).sum::<Result<usize>>()
    })?;
    Ok(bytes as f64 / start.elapsed().as_secs_f64() / 1e9)
}
