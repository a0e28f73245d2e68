use super::*;
use crate::Activation::{self, *};

pub(super) fn reference(activation: Activation, x: f32, times: Option<f32>) -> f32 {
    let (x, times) = (f64::from(x), times.map(f64::from));
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let slope = (2.0 / std::f64::consts::PI).sqrt();
    let y = match activation {
        Identity => x,
        Silu => x * sigmoid(x),
        Gelu => 0.5 * x * (1.0 + (slope * (x + 0.044715 * x.powi(3))).tanh()),
        Relu2 => x.max(0.0).powi(2),
        Sigmoid => sigmoid(x),
        SwigluOai => x.min(7.0) * sigmoid(1.702 * x.min(7.0)),
    };
    let gate =
        |times: f64| if activation == SwigluOai { times.clamp(-7.0, 7.0) + 1.0 } else { times };
    (y * times.map_or(1.0, gate)) as f32
}

#[test]
fn activations_match_their_formulas() {
    let ramp = (-100..100).map(|step| step as f32 * 0.113);
    let x: Vec<f32> = ramp.chain([-1e4, -100.0, -88.0, 88.0, 100.0, 1e4, f32::NAN]).collect();
    let gates: Vec<f32> = Random(3).floats(x.len()).iter().map(|gate| 10.0 * gate).collect();
    for isa in Isa::available() {
        for activation in [Identity, Silu, Gelu, Relu2, Sigmoid, SwigluOai] {
            for times in [None, Some(&gates[..])] {
                let mut y = x.clone();
                activation.apply_with(isa, &mut y, times);
                assert!(y.pop().unwrap().is_nan(), "{isa:?} {activation:?} hides NaN");
                for (i, &y) in y.iter().enumerate() {
                    let expected = reference(activation, x[i], times.map(|times| times[i]));
                    let close = (y - expected).abs() <= 1e-7 + 2e-6 * expected.abs();
                    assert!(close, "{isa:?} {activation:?}({}) is {y}, not {expected}", x[i]);
                    let mut alone = [x[i]];
                    activation.apply_with(isa, &mut alone, times.map(|times| &times[i..=i]));
                    assert_eq!(alone[0].to_bits(), y.to_bits());
                }
            }
        }
    }
}
