use super::*;
use crate::dequantize;

#[test]
fn every_instruction_set_expands_to_the_same_bits() {
    for &quant in Quant::ALL {
        let columns = if quant.is_float() { 77 } else { 11 * quant.block_len() };
        let weights = Weights::new(&mut Random(2), quant, 1, columns, false);
        for isa in Isa::available() {
            let mut values = vec![f32::NAN; columns];
            dequantize_with(isa, quant, &weights.bytes[1..], &mut values);
            assert_eq!(bits(&values), bits(&weights.values), "{quant:?} {isa:?}");
        }
    }
}

#[test]
fn every_f16_expands_exactly() {
    let halves: Vec<f16> =
        (0..=u16::MAX).map(f16::from_bits).filter(|half| !half.is_nan()).collect();
    let bytes: Vec<u8> = halves.iter().flat_map(|half| half.to_le_bytes()).collect();
    let expected: Vec<f32> = halves.iter().map(|half| half.to_f32()).collect();
    for isa in Isa::available() {
        let mut values = vec![0.0; halves.len()];
        dequantize_with(isa, Quant::F16, &bytes, &mut values);
        assert!(bits(&values) == bits(&expected), "{isa:?}");
    }
}

#[test]
fn names_and_sizes() {
    for &quant in Quant::ALL {
        assert_eq!(Quant::from_name(quant.name()), Some(quant));
    }
    assert_eq!(Quant::from_name("Q4_2"), None);
    assert_eq!(Quant::Q4_K.row_bytes(2048), 1152);
    assert_eq!(Quant::Q5_0.row_bytes(576), 396);
    assert_eq!(Quant::BF16.row_bytes(7), 14);
}

#[test]
fn bad_grids_are_refused() {
    set_grids();
    assert!(set_table("Q4_K", &[]).unwrap_err().contains("not a type with"));
    assert!(set_table("IQ3_S", &[1; 100]).unwrap_err().contains("2048 values"));
    assert!(set_table("IQ3_S", &[16; 2048]).unwrap_err().contains("1..=15"));
    assert!(set_table("IQ3_S", &[1; 2048]).unwrap_err().contains("already set"));
}

#[test]
#[should_panic(expected = "33 bytes of Q8_0 are not 32 weights")]
fn a_short_block_is_refused() {
    dequantize(Quant::Q8_0, &[0; 33], &mut [0.0; 32]);
}
