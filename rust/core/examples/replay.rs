//! Replays a routing trace through the expert cache, and prints hit rates.
//!
//! Usage: `replay TRACE EXPERTS_PER_LAYER`. Each line of the trace is one token: a JSON list with,
//! for each layer, the list of experts chosen.

use std::error::Error;

use orlop_core::memory::cache::ExpertCache;

const WARM_UP_TOKENS: usize = 32;

fn hit_rate(trace: &[Vec<Vec<u32>>], experts: usize, share: f64) -> f64 {
    let layers = trace[0].len();
    let mut cache = ExpertCache::new(vec![(experts, 1); layers]);
    cache.grow(1..1 + (share * (layers * experts) as f64) as u64);
    let (mut hits, mut uses) = (0, 0);
    for (index, token) in trace.iter().enumerate() {
        cache.age(1);
        for (layer, choices) in token.iter().enumerate() {
            let mut victims = cache.victims(layer, choices.len());
            cache.request(layer, choices, choices.len());
            cache.spare_chosen(&mut victims);
            for &expert in choices {
                let hit = cache.home(layer, expert as usize).is_some();
                if !hit {
                    cache.fetch(&mut victims, layer, expert as usize);
                }
                if index >= WARM_UP_TOKENS {
                    (hits, uses) = (hits + usize::from(hit), uses + 1);
                }
            }
        }
    }
    hits as f64 / uses as f64
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, experts] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: replay TRACE EXPERTS_PER_LAYER".into());
    };
    let text = std::fs::read_to_string(path)?;
    let trace: Vec<_> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    if trace.len() <= WARM_UP_TOKENS {
        return Err(format!("the trace needs more than {WARM_UP_TOKENS} tokens").into());
    }
    for share in [0.0625, 0.125, 0.25, 0.375] {
        let hits = 100.0 * hit_rate(&trace, experts.parse()?, share);
        println!("{:5.2}% cached: {hits:.1}% hits", 100.0 * share);
    }
    Ok(())
}
