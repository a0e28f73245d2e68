//! An NVIDIA GPU.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};

use super::driver::{Card, call, check, version};
use super::modules::{Module, Modules};
use super::{AWAIT_LINK, Device, EVENTS, Event, Stream, Timings};
use crate::Result;
use crate::kernels::pieces::{self, MAX_PIECE_S, Piece};
use crate::kernels::transfer::pace;
use crate::kernels::{Addr, Context, Gpu, Kernel, Launch};

/// Graphs can hold a kernel that starts early from CUDA 12.3 on.
const EARLY_STARTS_VERSION: i32 = 12030;

/// The keys of a launch's `extra` list.
const PARAMS_POINTER: usize = 1;
const PARAMS_SIZE: usize = 2;

/// Page tables take 8 bytes of VRAM for each page of pinned memory.
pub const PINNED_PER_TABLE_BYTE: usize = 512;
/// Left for whatever else the driver allocates while steps run.
const DRIVER_SPARE_BYTES: usize = 8 << 20;

pub struct Cuda {
    card: Card,
    gpu: Gpu,
    pool: Addr,
    streams: [sys::CUstream; 2],
    events: [sys::CUevent; EVENTS],
    modules: Modules,
    graphs: Vec<sys::CUgraphExec>,
    pinned: Vec<Addr>,
    /// Nanoseconds per byte, and the words in which an emulated link keeps its time.
    pace: Option<(f32, Addr)>,
    /// By stream: whether a copy or a wait came after its last kernel. Kernels read their weights
    /// before they wait for the one ahead, so the next must not start early.
    fenced: [bool; 2],
    early_starts: bool,
    /// The price of the launches since the last flush. None while they are only recorded.
    batch_s: Option<f64>,
    /// While timing, the events before and after each launch.
    marks: Option<Vec<(&'static str, [sys::CUevent; 2])>>,
}

// SAFETY: driver handles may be used from any thread, and every method binds the context first.
unsafe impl Send for Cuda {}

impl Cuda {
    /// Loads every kernel now: one loaded in the middle of a step would stall it and take memory.
    pub fn new(card: Card, gpu: Gpu, pool_bytes: usize, modules: Vec<Module>) -> Result<Self> {
        card.bind()?;
        let mut device = Self {
            card,
            gpu,
            pool: 0,
            streams: [ptr::null_mut(); 2],
            events: [ptr::null_mut(); EVENTS],
            modules: Modules::new(card),
            graphs: Vec::new(),
            pinned: Vec::new(),
            pace: None,
            fenced: [false; 2],
            early_starts: gpu.arch >= 90 && version() >= Some(EARLY_STARTS_VERSION),
            batch_s: Some(0.0),
            marks: None,
        };
        for kind in [Stream::Compute, Stream::Copy] {
            card.create_stream(kind, &mut device.streams[kind as usize])?;
        }
        for event in &mut device.events {
            call!(cuEventCreate(event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
        }
        modules.into_iter().try_for_each(|module| device.modules.load(module))?;
        // Windows would not refuse, but put the rest in host memory.
        if card.memory()?.0 < pool_bytes {
            check("cuMemAlloc_v2", CUresult::CUDA_ERROR_OUT_OF_MEMORY)?;
        }
        call!(cuMemAlloc_v2(&mut device.pool, pool_bytes))?;
        Ok(device)
    }

    /// Slows uploads down to emulate another link. `clock` is a zeroed word for each stream.
    pub fn pace_uploads(&mut self, ns_per_byte: f32, clock: Addr) {
        self.pace = (ns_per_byte > 0.0).then_some((ns_per_byte, clock));
    }

    /// A kernel that has started early holds its multiprocessors while it waits. That would starve
    /// another device of the same GPU, for which the kernel ahead of it may be waiting.
    pub fn forbid_early_starts(&mut self) {
        self.early_starts = false;
    }

    pub(super) fn stream(&self, stream: Stream) -> Result<sys::CUstream> {
        self.card.bind().map(|()| self.streams[stream as usize])
    }

    /// The card must be bound.
    fn launch(&mut self, stream: Stream, launch: &Launch) -> Result<()> {
        let fenced = std::mem::take(&mut self.fenced[stream as usize]);
        let Launch { name, grid, threads, shared_bytes, params, .. } = launch;
        let function = self.modules.function(launch)?;
        // SAFETY: the attribute is plain data, for which zero is valid.
        let mut early_start: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        early_start.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early_start.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: *threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: *shared_bytes,
            hStream: self.streams[stream as usize],
            attrs: &mut early_start,
            numAttrs: (self.early_starts && !fenced).into(),
        };
        let size = params.len();
        let extra =
            [PARAMS_POINTER, params.as_ptr() as usize, PARAMS_SIZE, &raw const size as usize, 0];
        let mut extra = extra.map(|word| word as *mut c_void);
        // SAFETY: the driver copies the parameters during the call; the rest is as in `call!`.
        check(name, unsafe {
            sys::cuLaunchKernelEx(&config, function, ptr::null_mut(), extra.as_mut_ptr())
        })
    }

    /// Queues a copy, held to the pace of an emulated link.
    fn copy(
        &mut self,
        stream: Stream,
        bytes: usize,
        queue: impl FnOnce(sys::CUstream) -> Result<()>,
    ) -> Result<()> {
        let handle = self.stream(stream)?;
        if let Some((ns_per_byte, clock)) = self.pace {
            self.launch(
                stream,
                &pace(clock + 8 * stream as u64, (bytes as f32 * ns_per_byte) as u64),
            )?;
        }
        self.timed(AWAIT_LINK, stream, |_| queue(handle))?;
        self.fenced[stream as usize] = true;
        let Some((_, clock)) = self.pace else { return Ok(()) };
        self.timed(AWAIT_LINK, stream, |this| {
            this.launch(stream, &pace(clock + 8 * stream as u64, 0))
        })
    }

    /// Queues some work, between two marks if the stream is being timed. The card must be bound.
    fn timed(
        &mut self,
        name: &'static str,
        stream: Stream,
        queue: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if self.marks.is_none() || matches!(stream, Stream::Copy) {
            return queue(self);
        }
        let stream = self.streams[stream as usize];
        let before = Self::mark(stream)?;
        queue(self)?;
        let after = Self::mark(stream)?;
        self.marks.get_or_insert_default().push((name, [before, after]));
        Ok(())
    }

    fn mark(stream: sys::CUstream) -> Result<sys::CUevent> {
        let mut event = ptr::null_mut();
        call!(cuEventCreate(&mut event, 0))?;
        call!(cuEventRecord(event, stream)).map(|()| event)
    }
}

impl Device for Cuda {
    fn pool(&self) -> Addr {
        self.pool
    }

    fn pin(&mut self, host: Addr, bytes: usize) -> Option<Addr> {
        self.card.bind().ok()?;
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        call!(cuMemHostRegister_v2(host as *mut c_void, bytes, flags)).ok()?;
        self.pinned.push(host);
        let mut mapped = 0;
        call!(cuMemHostGetDevicePointer_v2(&mut mapped, host as *mut c_void, 0)).ok()?;
        Some(mapped)
    }

    fn unpin(&mut self, host: Addr) {
        for host in self.pinned.extract_if(.., |pinned| *pinned == host) {
            let _ = self.card.bind().and(call!(cuMemHostUnregister(host as *mut c_void)));
        }
    }

    fn can_map(&self, bytes: usize) -> bool {
        let needed_bytes = bytes / PINNED_PER_TABLE_BYTE + DRIVER_SPARE_BYTES;
        let memory = self.card.bind().and_then(|()| self.card.memory());
        memory.is_ok_and(|(free_bytes, _)| free_bytes >= needed_bytes)
    }

    fn upload(&mut self, stream: Stream, to: Addr, host: Addr, bytes: usize) -> Result<()> {
        self.copy(stream, bytes, |stream| {
            call!(cuMemcpyHtoDAsync_v2(to, host as *const c_void, bytes, stream))
        })
    }

    fn download(&mut self, stream: Stream, host: Addr, from: Addr, bytes: usize) -> Result<()> {
        self.copy(stream, bytes, |stream| {
            call!(cuMemcpyDtoHAsync_v2(host as *mut c_void, from, bytes, stream))
        })
    }

    fn run(&mut self, kernel: &Arc<dyn Kernel>, context: Context) -> Result<()> {
        let stream = self.stream(Stream::Compute)?;
        if let Some(word) = kernel.awaits_zero() {
            let equal = sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
            self.timed("await_drive", Stream::Compute, |_| {
                call!(cuStreamWaitValue32_v2(stream, word, 0, equal))
            })?;
            self.fenced[Stream::Compute as usize] = true;
        }
        for Piece { launches, work } in pieces::of(kernel.as_ref(), context, &self.gpu) {
            // Windows' watchdog may time a whole batch as one.
            let seconds = work.seconds(&self.gpu);
            if self.batch_s.is_some_and(|batch_s| batch_s + seconds > MAX_PIECE_S) {
                self.flush()?;
            }
            self.batch_s = self.batch_s.map(|batch_s| batch_s + seconds);
            for launch in launches {
                let queue = |this: &mut Self| this.launch(Stream::Compute, &launch);
                self.timed(launch.name, Stream::Compute, queue)?;
            }
        }
        Ok(())
    }

    fn record(&mut self, kernels: Vec<Arc<dyn Kernel>>, context: Context) -> Result<()> {
        let stream = self.stream(Stream::Compute)?;
        let (mut graph, mut ready) = (ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        call!(cuStreamBeginCapture_v2(stream, mode))?;
        let batch_s = self.batch_s.take();
        let launched = kernels.iter().try_for_each(|kernel| self.run(kernel, context));
        self.batch_s = batch_s;
        let ended = call!(cuStreamEndCapture(stream, &mut graph));
        let built = launched
            .and(ended)
            .and_then(|()| call!(cuGraphInstantiateWithFlags(&mut ready, graph, 0)));
        if !graph.is_null() {
            call!(cuGraphDestroy(graph))?;
        }
        built?;
        self.graphs.push(ready);
        call!(cuGraphUpload(ready, stream))
    }

    fn replay(&mut self, recording: usize) -> Result<()> {
        let stream = self.stream(Stream::Compute)?;
        call!(cuGraphLaunch(self.graphs[recording], stream))
    }

    fn signal(&mut self, stream: Stream, event: Event) -> Result<()> {
        let stream = self.stream(stream)?;
        call!(cuEventRecord(self.events[event.0], stream))
    }

    fn wait(&mut self, stream: Stream, event: Event) -> Result<()> {
        let handle = self.stream(stream)?;
        self.fenced[stream as usize] = true;
        self.timed(AWAIT_LINK, stream, |this| {
            call!(cuStreamWaitEvent(handle, this.events[event.0], 0))
        })
    }

    fn await_event(&mut self, event: Event) -> Result<()> {
        self.card.bind()?;
        call!(cuEventSynchronize(self.events[event.0]))
    }

    fn is_idle(&mut self, stream: Stream) -> Result<bool> {
        let stream = self.stream(stream)?;
        // SAFETY: the stream is live.
        match unsafe { sys::cuStreamQuery(stream) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuStreamQuery", status).map(|()| true),
        }
    }

    /// Under Windows' driver model, launches and copies wait in a batch until a call like this.
    fn flush(&mut self) -> Result<()> {
        self.batch_s = Some(0.0);
        self.is_idle(Stream::Compute).and(self.is_idle(Stream::Copy)).map(drop)
    }

    fn finish(&mut self, stream: Stream) -> Result<()> {
        let stream = self.stream(stream)?;
        call!(cuStreamSynchronize(stream))
    }

    fn start_timing(&mut self) {
        self.marks = Some(Vec::new());
    }

    fn stop_timing(&mut self) -> Result<Timings> {
        let (marks, mut timings) = (self.marks.take().unwrap_or_default(), Timings::new());
        self.finish(Stream::Compute)?;
        for (name, [before, after]) in marks {
            let mut milliseconds = 0.0;
            call!(cuEventElapsedTime(&mut milliseconds, before, after))?;
            call!(cuEventDestroy_v2(before)).and(call!(cuEventDestroy_v2(after)))?;
            *timings.entry(name.into()).or_default() += f64::from(milliseconds) / 1e3;
        }
        Ok(timings)
    }
}

impl Drop for Cuda {
    /// Errors are dropped: after a fault every call fails, and there is nothing left to do about it.
    fn drop(&mut self) {
        let _ = self.card.bind();
        for stream in self.streams.into_iter().filter(|stream| !stream.is_null()) {
            let _ = call!(cuStreamSynchronize(stream)).and(call!(cuStreamDestroy_v2(stream)));
        }
        for event in self.events.into_iter().filter(|event| !event.is_null()) {
            let _ = call!(cuEventDestroy_v2(event));
        }
        for &graph in &self.graphs {
            let _ = call!(cuGraphExecDestroy(graph));
        }
        while let Some(&host) = self.pinned.last() {
            self.unpin(host);
        }
        if self.pool != 0 {
            let _ = call!(cuMemFree_v2(self.pool));
        }
    }
}
