//! Times one row by each quantised type, on one thread, beside llama.cpp's `vec_dot`.
//!
//! `cargo run --release -p orlop-cpu --example peer -- PATH/libggml-cpu.so [TYPE...]`
//!
//! The two take turns on matrices that start outside the caches.

#[cfg(target_os = "linux")]
mod clock;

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
    const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;

    type Quantise = unsafe extern "C" fn(*const f32, *mut u8, i64);
    type Dot =
        unsafe extern "C" fn(c_int, *mut f32, usize, *const u8, usize, *const u8, usize, c_int);

    unsafe extern "C" {
        fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
        fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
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

    /// Random blocks, which reach every entry of a grid. Their scales are all alike, as in a model:
    /// the peer looks them up in a table, which random ones would drive out of its cache.
    fn random_blocks(quant: Quant) -> Vec<u8> {
        let (size, byte) = (quant.block_bytes(), |i: u64| (i * i).wrapping_mul(GOLDEN) >> 56);
        let mut pattern: Vec<u8> = (0..4096 * size as u64).map(|i| byte(i) as u8).collect();
        let scales = match quant {
            Quant::Q2_K => size - 4..size,
            Quant::Q3_K | Quant::Q6_K | Quant::TQ1_0 | Quant::TQ2_0 => size - 2..size,
            Quant::IQ1_M => size - 8..size,
            Quant::Q4_1 | Quant::Q5_1 | Quant::Q4_K | Quant::Q5_K | Quant::NVFP4 => 0..4,
            _ => 0..2,
        };
        pattern.chunks_mut(size).for_each(|block| block[scales.clone()].fill(0x2C));
        pattern.repeat(COLD_BYTES / pattern.len())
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
        let (mut pool, mut times) = (Pool::new(1), [vec![], vec![]]);
        for (turn, matrix) in
            weights.chunks_exact(rows * row_bytes).cycle().take(2 * RUNS).enumerate()
        {
            let (data, start) = (matrix.as_ptr(), crate::clock::seconds());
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
            times[turn % 2].push(crate::clock::seconds() - start);
        }
        times.map(|times| (rows * row_bytes) as f64 / crate::clock::near_best(times) / 1e9)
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
            let weights = random_blocks(quant);
            print!("{:8}", quant.name());
            for columns in [2560, 640].into_iter().filter(|n| n % quant.block_len() == 0) {
                let [own, peer] = rates(library, &weights, quant, columns);
                print!(" {columns:6}: {own:4.1} {peer:4.1}");
            }
            println!();
        }
    }
}
