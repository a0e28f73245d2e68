//! A virtual device: a GPU's separate pool, asynchronous streams and slow link, played by the CPU.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use orlop_cpu::Pool;

use super::{AWAIT_LINK, Cpu, Device, EVENTS, Event, Stream, Timings};
use crate::Result;
use crate::base::ensure;
use crate::base::lock;
use crate::kernels::{Addr, Context, Kernel, slice, slice_mut};

type Job = Box<dyn FnOnce() + Send>;

/// How far a stream has come.
#[derive(Default)]
struct Progress {
    /// Jobs done, and whether one has panicked.
    state: Mutex<(u64, bool)>,
    changed: Condvar,
}

impl Progress {
    fn reach(&self, jobs: u64) {
        drop(self.changed.wait_while(lock(&self.state), |(done, _)| *done < jobs));
    }
}

struct Queue {
    jobs: Option<Sender<Job>>,
    queued: u64,
    progress: Arc<Progress>,
    thread: Option<JoinHandle<()>>,
}

impl Queue {
    fn new(delay_seed: Option<u64>) -> Self {
        let (jobs, inbox) = channel::<Job>();
        let progress = Arc::<Progress>::default();
        let (shared, mut delays) = (progress.clone(), delay_seed.map(fastrand::Rng::with_seed));
        let thread = thread::spawn(move || {
            for job in inbox {
                if let Some(delays) = &mut delays
                    && delays.u8(..4) == 0
                {
                    thread::sleep(Duration::from_micros(delays.u64(..1000)));
                }
                let panicked = catch_unwind(AssertUnwindSafe(job)).is_err();
                let mut state = lock(&shared.state);
                *state = (state.0 + 1, state.1 || panicked);
                shared.changed.notify_all();
            }
        });
        Self { jobs: Some(jobs), queued: 0, progress, thread: Some(thread) }
    }

    fn queue(&mut self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let sent = self.jobs.as_ref().is_some_and(|jobs| jobs.send(Box::new(job)).is_ok());
        ensure!(sent, Device, "the virtual device has stopped"; "load the model again");
        self.queued += 1;
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.jobs = None;
        self.thread.take().map(JoinHandle::join);
    }
}

pub struct Virtual {
    /// First, so that they stop before the memory goes.
    streams: [Queue; 2],
    processor: Arc<Mutex<Cpu>>,
    pool: Addr,
    /// The stream and the number of jobs that each event stands for.
    events: [(usize, u64); EVENTS],
    pace_ns_per_byte: f32,
    poison: bool,
}

impl Virtual {
    /// With a `delay_seed`, streams pause at random and idle memory is filled with NaN.
    pub fn new(
        pool_bytes: usize,
        threads: Pool,
        pace_ns_per_byte: f32,
        delay_seed: Option<u64>,
    ) -> Result<Self> {
        let processor = Cpu::new(pool_bytes, Arc::new(Mutex::new(threads)))?;
        let mut device = Self {
            streams: [0, 1].map(|stream| Queue::new(delay_seed.map(|seed| seed ^ stream))),
            pool: processor.pool(),
            processor: Arc::new(Mutex::new(processor)),
            events: Default::default(),
            pace_ns_per_byte,
            poison: delay_seed.is_some(),
        };
        device.discard(device.pool..device.pool + pool_bytes as u64);
        Ok(device)
    }

    fn compute(&mut self, job: impl FnOnce(&mut Cpu) -> Result<()> + Send + 'static) -> Result<()> {
        let processor = self.processor.clone();
        let job = move || job(&mut lock(&processor)).expect("the CPU does not refuse work");
        self.streams[Stream::Compute as usize].queue(job)
    }

    /// Queues a copy, or a wait for one.
    fn on_link(&mut self, stream: Stream, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let Stream::Compute = stream else { return self.streams[stream as usize].queue(job) };
        self.compute(move |cpu| {
            let start = Instant::now();
            job();
            cpu.note(AWAIT_LINK, start);
            Ok(())
        })
    }
}

impl Device for Virtual {
    fn pool(&self) -> Addr {
        self.pool
    }

    fn pin(&mut self, host: Addr, _: usize) -> Option<Addr> {
        Some(host)
    }

    fn upload(&mut self, stream: Stream, to: Addr, host: Addr, bytes: usize) -> Result<()> {
        let paced = Duration::from_nanos((bytes as f32 * self.pace_ns_per_byte) as u64);
        self.on_link(stream, move || {
            let start = Instant::now();
            // SAFETY: both ends are host memory that stays alive, by the trait's contract.
            unsafe { slice_mut::<u8>(to, bytes).copy_from_slice(slice(host, bytes)) };
            thread::sleep(paced.saturating_sub(start.elapsed()));
        })
    }

    fn run(&mut self, kernel: &Arc<dyn Kernel>, context: Context) -> Result<()> {
        let kernel = kernel.clone();
        self.compute(move |cpu| cpu.run(&kernel, context))
    }

    fn record(&mut self, kernels: Vec<Arc<dyn Kernel>>, context: Context) -> Result<()> {
        lock(&self.processor).record(kernels, context)
    }

    fn replay(&mut self, recording: usize) -> Result<()> {
        self.compute(move |cpu| cpu.replay(recording))
    }

    fn signal(&mut self, stream: Stream, event: Event) -> Result<()> {
        self.events[event.0] = (stream as usize, self.streams[stream as usize].queued);
        Ok(())
    }

    fn wait(&mut self, stream: Stream, event: Event) -> Result<()> {
        let (other, jobs) = self.events[event.0];
        let progress = self.streams[other].progress.clone();
        self.on_link(stream, move || progress.reach(jobs))
    }

    fn await_event(&mut self, event: Event) -> Result<()> {
        let (stream, jobs) = self.events[event.0];
        self.streams[stream].progress.reach(jobs);
        Ok(())
    }

    fn is_idle(&mut self, stream: Stream) -> Result<bool> {
        let stream = &self.streams[stream as usize];
        Ok(lock(&stream.progress.state).0 == stream.queued)
    }

    fn finish(&mut self, stream: Stream) -> Result<()> {
        let stream = &self.streams[stream as usize];
        stream.progress.reach(stream.queued);
        let panicked = std::mem::take(&mut lock(&stream.progress.state).1);
        ensure!(!panicked, Device, "a kernel failed on the virtual device"; "please report this");
        Ok(())
    }

    fn discard(&mut self, memory: Range<Addr>) {
        if self.poison {
            // SAFETY: the memory is part of the pool, and the caller says that nothing uses it.
            unsafe {
                slice_mut::<u8>(memory.start, (memory.end - memory.start) as usize).fill(0xff)
            };
        }
    }

    fn start_timing(&mut self) {
        lock(&self.processor).start_timing();
    }

    fn stop_timing(&mut self) -> Result<Timings> {
        lock(&self.processor).stop_timing()
    }
}
