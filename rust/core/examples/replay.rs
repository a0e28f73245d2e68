//! Replays a routing trace through the expert cache, and prints its hit rates beside those of
//! two plainer policies.
//!
//! Usage: `replay TRACE EXPERTS_PER_LAYER`. Each line of the trace is one token: a JSON list with,
//! for each layer, the list of experts chosen.

use std::error::Error;

use orlop_core::memory::expert_cache::ExpertCache;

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
                let hit = cache.slot(layer, expert as usize).is_some();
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

/// Of a cache that evicts by one count with this `decay` a token, or else the least recently used.
fn plain_hit_rate(trace: &[Vec<Vec<u32>>], experts: usize, share: f64, decay: Option<f64>) -> f64 {
    let keys = trace[0].len() * experts;
    let (mut worths, mut cached) = (vec![0.0; keys], Vec::new());
    let (mut hits, mut uses, mut clock) = (0, 0, 0.0);
    for (index, token) in trace.iter().enumerate() {
        worths.iter_mut().for_each(|worth| *worth *= decay.unwrap_or(1.0));
        for (layer, choices) in token.iter().enumerate() {
            let chosen: Vec<_> = choices.iter().map(|&e| layer * experts + e as usize).collect();
            for &key in &chosen {
                clock += 1.0;
                worths[key] = if decay.is_some() { worths[key] + 1.0 } else { clock };
                let hit = cached.contains(&key);
                if !hit && cached.len() < (share * keys as f64) as usize {
                    cached.push(key);
                } else if !hit {
                    let idle = cached.iter_mut().filter(|key| !chosen.contains(key));
                    if let Some(victim) = idle.min_by(|a, b| worths[**a].total_cmp(&worths[**b])) {
                        *victim = key;
                    }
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
        let experts = experts.parse()?;
        let hits = 100.0 * hit_rate(&trace, experts, share);
        let [decayed, lru] =
            [Some(0.97), None].map(|decay| 100.0 * plain_hit_rate(&trace, experts, share, decay));
        println!(
            "{:5.2}% cached: {hits:.1}% hits (counts decayed by 0.97: {decayed:.1}%, LRU: {lru:.1}%)",
            100.0 * share
        );
    }
    Ok(())
}
