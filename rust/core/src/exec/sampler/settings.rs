//! The settings of a sampler, under llama-server's names, and the chain of stages that they make.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Penalties,
    Dry,
    TopNSigma,
    TopK,
    TypP,
    TopP,
    MinP,
    Xtc,
    Temperature,
    Infill,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sampling {
    /// The stages, in the order in which they apply.
    pub samplers: Vec<Stage>,
    pub seed: u64,
    /// Zero takes the likeliest token.
    pub temperature: f32,
    pub dynatemp_range: f32,
    pub dynatemp_exponent: f32,
    /// Zero keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    pub top_n_sigma: f32,
    pub xtc_probability: f32,
    pub xtc_threshold: f32,
    /// The fewest tokens that top-p, min-p, typical-p and XTC may leave.
    pub min_keep: usize,
    pub repeat_penalty: f32,
    /// How many of the latest tokens are penalised.
    pub repeat_last_n: usize,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub dry_multiplier: f32,
    pub dry_base: f32,
    pub dry_allowed_length: usize,
    pub dry_penalty_last_n: usize,
    pub dry_sequence_breakers: Vec<String>,
}

impl Sampling {
    /// The stages that change anything.
    pub(super) fn chain(&self) -> Vec<Stage> {
        self.samplers.iter().copied().filter(|&stage| self.is_on(stage)).collect()
    }

    fn is_on(&self, stage: Stage) -> bool {
        match stage {
            Stage::Penalties => {
                self.repeat_penalty != 1.0
                    || self.presence_penalty != 0.0
                    || self.frequency_penalty != 0.0
            }
            Stage::Dry => self.dry_multiplier > 0.0 && self.dry_penalty_last_n > 0,
            Stage::TopNSigma => self.top_n_sigma > 0.0,
            Stage::TopK => self.top_k > 0,
            Stage::TypP => self.typical_p < 1.0,
            Stage::TopP => self.top_p < 1.0,
            Stage::MinP => self.min_p > 0.0,
            Stage::Xtc => self.xtc_probability > 0.0 && self.xtc_threshold <= 0.5,
            Stage::Temperature => self.temperature != 1.0 || self.dynatemp_range > 0.0,
            Stage::Infill => true,
        }
    }

    /// How many of the likeliest tokens can matter to `stages`, if not all.
    pub(super) fn needed(&self, stages: &[Stage]) -> Option<usize> {
        let keeps_the_best = |stage: &&Stage| {
            matches!(stage, Stage::TopNSigma | Stage::TopK | Stage::TopP | Stage::MinP)
        };
        let is_greedy = self.temperature <= 0.0 && self.dynatemp_range <= 0.0;
        if is_greedy && stages.iter().find(|s| !keeps_the_best(s)) == Some(&Stage::Temperature) {
            return Some(1);
        }
        (stages.first() == Some(&Stage::TopK)).then_some(self.top_k)
    }
}
