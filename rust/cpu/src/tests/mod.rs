//! Each kernel against plain scalar arithmetic, on every instruction set that the machine has.

mod activations;
mod attention;
mod formats;
mod pool;
mod products;

use half::{bf16, f16};

use crate::formats::dequantize_with;
use crate::simd::Isa;
use crate::{Matrix, Pool, Quant, Rows, set_table};

fn pool(isa: Isa, threads: usize, exact: bool) -> Pool {
    let mut pool = Pool::new(threads);
    pool.isa = isa;
    pool.set_exact(exact);
    pool
}

/// A linear congruential generator.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 32) as u32
    }

    /// Uniform in -1..1.
    fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.next() as i32 as f32 / 2_147_483_648.0).collect()
    }
}

fn rows(values: &mut [f32], stride: usize, width: usize) -> Rows {
    Rows { data: values.as_mut_ptr(), stride, width }
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Made-up grids that span the allowed values. Every call sets the same ones.
fn set_grids() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let mut random = Random(1);
        for &quant in Quant::ALL {
            if let Some((len, range)) = quant.table_shape() {
                let mut pick = || range.start() + (random.next() as usize % range.len()) as i8;
                set_table(quant.name(), &(0..len).map(|_| pick()).collect::<Vec<_>>()).unwrap();
            }
        }
    });
}

/// Random weights of magnitude up to 1, and the floats that they stand for.
struct Weights {
    quant: Quant,
    columns: usize,
    /// Starts with a spare byte, so that the weights are not aligned.
    bytes: Vec<u8>,
    values: Vec<f32>,
    bias: Vec<f32>,
}

impl Weights {
    fn new(random: &mut Random, quant: Quant, rows: usize, columns: usize, bias: bool) -> Weights {
        set_grids();
        let (mut bytes, mut values) = (vec![0], vec![]);
        // A few blocks in random order are as good as many, and quicker to find.
        let blocks: Vec<_> = (0..23).map(|_| random_block(random, quant)).collect();
        for _ in 0..rows * columns / quant.block_len() {
            let block = &blocks[random.next() as usize % blocks.len()];
            bytes.extend(&block.0);
            values.extend(&block.1);
        }
        Weights { quant, columns, bytes, values, bias: random.floats(if bias { rows } else { 0 }) }
    }

    fn matrix(&self) -> Matrix {
        Matrix {
            data: self.bytes[1..].as_ptr(),
            quant: self.quant,
            rows: self.values.len() / self.columns,
            columns: self.columns,
            bias: if self.bias.is_empty() { std::ptr::null() } else { self.bias.as_ptr() },
            scale: std::ptr::null(),
        }
    }

    /// `W x + bias`, with `x` rounded to 8 bits in blocks of 32 unless the weights are floats.
    fn times(&self, x: &[f32]) -> Vec<f32> {
        let mut x = x.to_vec();
        for block in x.chunks_mut(32).filter(|_| !self.quant.is_float()) {
            let largest = block.iter().fold(1e-30, |largest, value| value.abs().max(largest));
            let round =
                |value: f32| (value * (127.0 / largest)).round_ties_even() * largest / 127.0;
            block.iter_mut().for_each(|value| *value = round(*value));
        }
        let bias = self.bias.iter().chain(std::iter::repeat(&0.0));
        self.values
            .chunks(self.columns)
            .zip(bias)
            .map(|(row, bias)| dot(row, &x) as f32 + bias)
            .collect()
    }
}

fn random_block(random: &mut Random, quant: Quant) -> (Vec<u8>, Vec<f32>) {
    loop {
        let value = random.floats(1)[0];
        let bytes: Vec<u8> = match quant {
            Quant::F32 => value.to_le_bytes().into(),
            Quant::F16 => f16::from_f32(value).to_le_bytes().into(),
            Quant::BF16 => bf16::from_f32(value).to_le_bytes().into(),
            _ => (0..quant.block_bytes()).map(|_| random.next() as u8).collect(),
        };
        let mut values = vec![0.0; quant.block_len()];
        dequantize_with(Isa::Portable, quant, &bytes, &mut values);
        if values.iter().all(|v| v.abs() <= 1.0) && values.iter().any(|v| v.abs() > 0.05) {
            return (bytes, values);
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Every value is within `tolerance` of the expected one, relative to the largest of those.
#[track_caller]
fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, case: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len());
    let limit = tolerance * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= limit,
            "{case:?}: [{index}] is {found}, not {expected}"
        );
    }
}
