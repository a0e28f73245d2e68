//! Times one row by each quantised type, on one thread, beside llama.cpp's `vec_dot`.
//!
//! `cargo run --release -p orlop-cpu --example peer -- PATH/libggml-cpu.so [TYPE...]`
//!
//! The two take turns on matrices that start outside the caches. Each figure is the best of many
//! runs by the thread's CPU time, so other work on the machine disturbs it little.

#[cfg(target_os = "linux")]
fn main() {
    linux::main()
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("This benchmark needs Linux.");
}

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::{CString, c_char, c_int, c_void};

    use orlop_cpu::*;

    const COLD_BYTES: usize = 256 << 20;
    const WEIGHTS: usize = 2048 * 2560;
    const RUNS: usize = 200;

    type Quantise = unsafe extern "C" fn(*const f32, *mut u8, i64);
    type Dot =
        unsafe extern "C" fn(c_int, *mut f32, usize, *const u8, usize, *const u8, usize, c_int);

    unsafe extern "C" {
        fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
        fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
        fn clock_gettime(clock: c_int, time: *mut [i64; 2]) -> c_int;
    }

    fn thread_seconds() -> f64 {
        const CLOCK_THREAD_CPUTIME_ID: c_int = 3;
        let mut time = [0; 2];
        // SAFETY: the array has the layout of a `timespec`.
        unsafe { clock_gettime(CLOCK_THREAD_CPUTIME_ID, &mut time) };
        time[0] as f64 + time[1] as f64 * 1e-9
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F>(library: *mut c_void, name: &str) -> F {
        // SAFETY: the caller's promise.
        unsafe {
            let found = dlsym(library, CString::new(name).expect("a plain name").as_ptr());
            assert!(!found.is_null(), "the library has no {name}");
            std::mem::transmute_copy(&found)
        }
    }

    /// GB/s for orlop and for the peer. Both round the input inside the timed part.
    fn rates(library: *mut c_void, weights: &[u8], quant: Quant, columns: usize) -> [f64; 2] {
        let input = match quant {
            Quant::Q4_1 | Quant::Q5_1 => "q8_1",
            _ if quant.block_len() == 256 => "q8_K",
            _ => "q8_0",
        };
        let name = quant.name().to_lowercase().replace("_k", "_K");
        // SAFETY: these are their types in ggml.
        let (quantise, dot): (Quantise, Dot) = unsafe {
            let quantise = function(library, &format!("quantize_row_{input}"));
            (quantise, function(library, &format!("ggml_vec_dot_{name}_{input}")))
        };
        let (rows, row_bytes) = (WEIGHTS / columns, quant.row_bytes(columns));
        let mut x: Vec<f32> = (0..columns).map(|i| (i % 29) as f32 / 29.0 - 0.5).collect();
        let (mut rounded, mut out) = (vec![0_u64; columns], vec![0.0; rows]);
        let x = Rows { data: x.as_mut_ptr(), stride: columns, width: columns };
        let out = Rows { data: out.as_mut_ptr(), stride: rows, width: rows };
        let (target, rounded) =
            (Target { rows: out, scale: 1.0, accumulate: false }, rounded.as_mut_ptr().cast());
        let (mut pool, mut best) = (Pool::new(1), [f64::MAX; 2]);
        for (turn, matrix) in
            weights.chunks_exact(rows * row_bytes).cycle().take(2 * RUNS).enumerate()
        {
            let (data, start) = (matrix.as_ptr(), thread_seconds());
            // SAFETY: the chunk, the input and the output have the sizes that are given.
            unsafe {
                if turn % 2 == 0 {
                    linear(&mut pool, x, 1, &[(Matrix::plain(data, quant, rows, columns), target)]);
                } else {
                    quantise(x.data, rounded, columns as i64);
                    for row in 0..rows {
                        let (to, from) = (out.data.add(row), data.add(row * row_bytes));
                        dot(columns as c_int, to, 0, from, 0, rounded, 0, 1);
                    }
                }
            }
            best[turn % 2] = best[turn % 2].min(thread_seconds() - start);
        }
        best.map(|seconds| (rows * row_bytes) as f64 / seconds / 1e9)
    }

    pub fn main() {
        let args: Vec<String> = std::env::args().skip(1).collect();
        let path =
            CString::new(args.first().expect("name libggml-cpu.so").as_str()).expect("a path");
        // SAFETY: the user names a build of ggml, whose start-up function takes nothing.
        let library = unsafe {
            let library = dlopen(path.as_ptr(), 1);
            assert!(!library.is_null(), "cannot load {path:?}");
            function::<unsafe extern "C" fn()>(library, "ggml_cpu_init")();
            library
        };
        // Random bytes reach every entry of a grid. Those that would make MXFP4's scales subnormal,
        // and so slow, are left out.
        let byte = |i: u64| (i.wrapping_mul(i).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8;
        let pattern: Vec<u8> = (0..1 << 20).map(|i| byte(i).max(16)).collect();
        let weights = pattern.repeat(COLD_BYTES / pattern.len());
        println!("{}: GB/s for orlop and the peer, by the length of a row", instruction_set());
        // The peer lacks PQ2_0 and PTQ1_0.
        let shared = |quant: &&Quant| !quant.is_float() && !quant.name().starts_with('P');
        for &quant in Quant::ALL.iter().filter(shared) {
            if args.len() > 1 && !args.iter().any(|arg| arg == quant.name()) {
                continue;
            }
            if let Some(len) = quant.table_len() {
                set_table(quant.name(), &vec![1; len]).expect("a valid grid");
            }
            print!("{:8}", quant.name());
            for columns in [2560, 640].into_iter().filter(|n| n % quant.block_len() == 0) {
                let [own, peer] = rates(library, &weights, quant, columns);
                print!(" {columns:6}: {own:4.1} {peer:4.1}");
            }
            println!();
        }
    }
}
