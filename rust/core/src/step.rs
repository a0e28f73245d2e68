//! A whole step of one stage as a list of actions: inputs, layers, then logits or the hand-off.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use crate::Result;
use crate::experts::mailbox::Line;
use crate::host::errands::{Errand, Tray};
use crate::kernels::errand;
use crate::kernels::transfer::{Transfer, Transfers, pace};
use crate::kernels::{Addr, Batch, Context, Gpu, Kernel, Span, Unit};
use crate::layout::Layout;
use crate::lowering::{Action, Addresses, Commit, Lowering, NOWHERE, Routes, Supply};
use crate::ops::View;
use crate::placement::Settings;

/// The output layer runs on this many rows at a time, which bounds the memory for logits.
pub const HEAD_ROWS: usize = 16;

/// All that the kernels of a step depend on.
#[derive(Clone, Debug)]
pub struct Shape {
    pub rows: usize,
    /// Empty for a decode step.
    pub spans: Vec<Span>,
    /// The rows that get logits.
    pub outputs: Vec<Range<usize>>,
    /// Whether the experts of cached layers are brought in ahead.
    pub streamed: bool,
    /// Whether its last tokens may be taken back.
    pub tentative: bool,
}

impl Shape {
    pub fn decode(rows: usize) -> Self {
        Self {
            rows,
            spans: Vec::new(),
            outputs: std::iter::once(0..rows).collect(),
            streamed: false,
            tentative: false,
        }
    }

    /// The most demanding step of `rows` tokens: the one that fills the context.
    pub fn prompt(rows: usize, settings: &Settings, streamed: bool) -> Self {
        let first_position = settings.context.saturating_sub(rows);
        let spans = vec![Span { first_row: 0, rows, sequence: 0, first_position }];
        Self { rows, spans, streamed, ..Self::decode(rows.min(HEAD_ROWS)) }
    }

    /// The most demanding tentative step of `rows` tokens.
    pub fn attempt(rows: usize, settings: &Settings) -> Self {
        Self { tentative: true, ..Self::prompt(rows, settings, false) }
    }

    /// Whether it extends replies, and so is likely to be followed by many like it.
    pub fn replies(&self) -> bool {
        self.spans.is_empty() || self.tentative
    }

    pub fn batch(&self, settings: &Settings) -> Batch {
        let (rows, spans, context) = (self.rows, self.spans.clone(), settings.context);
        Batch { rows, positions: 0, sequences: 0, spans, context, tentative: self.tentative }
    }
}

pub struct Lowered {
    pub actions: Vec<Action>,
    pub context: Context,
    pub errands: Vec<Box<dyn Errand>>,
    pub batch: Batch,
    pub commits: Vec<Commit>,
    /// The journal, which starts at `top`.
    pub journal_bytes: usize,
    /// The working memory, which ends at the `top` that the step was lowered for.
    pub frame_bytes: usize,
    /// Rows of logits that are in the staging memory at the end.
    pub staged_logits: usize,
}

impl Lowered {
    pub fn kernels(&self) -> impl Iterator<Item = &Arc<dyn Kernel>> {
        self.actions.iter().filter_map(|action| match action {
            Action::Run(kernel) => Some(kernel),
            _ => None,
        })
    }
}

/// A layout, with its memory at known addresses.
pub struct Site<'a> {
    pub layout: &'a Layout,
    pub addresses: &'a Addresses,
    pub pool: Addr,
    /// As kernels see it.
    pub staging: Addr,
    pub tray: Tray,
    pub routes: Option<&'a Routes>,
}

impl<'a> Site<'a> {
    /// The site of a dry run.
    pub fn nowhere(layout: &'a Layout) -> Self {
        static NONE: std::sync::LazyLock<Addresses> = std::sync::LazyLock::new(Addresses::default);
        Self {
            layout,
            addresses: &NONE,
            pool: NOWHERE,
            staging: NOWHERE,
            tray: Tray::default(),
            routes: None,
        }
    }

    pub fn lower(&self, shape: &Shape, top: Addr) -> Result<Lowered> {
        let Layout { program, settings, staging, cached, .. } = self.layout;
        let mut step = Lowering::new(program, settings, self.addresses, shape.batch(settings), top);
        let lookups = self.layout.lookups.iter();
        step.lookups = lookups.map(|(rows, offset)| (rows, self.staging + offset)).collect();
        (step.routes, step.tray) = (self.routes, self.tray);
        let (residual, residual_bytes) = (step.residual, shape.rows * program.width() * 4);
        step.push(Transfer::new(
            step.batch.positions,
            self.staging + staging.batch,
            2 * shape.rows * 4,
        ));
        step.push(Transfer::new(residual.addr, self.staging + staging.residual, residual_bytes));

        for index in self.layout.spec.layers() {
            let supply = match cached.iter().position(|layer| layer.index == index) {
                None => Supply::Resident,
                Some(layer) if shape.streamed => Supply::Streamed {
                    table: self.pool
                        + self.layout.expert_tables
                        + (layer * self.layout.expert_table_entries * 8) as u64,
                    choices: self.staging + staging.choices + layer as u64 * staging.choices_stride,
                },
                Some(layer) => Supply::OnDemand {
                    line: self.line().for_pairs(shape.rows * cached[layer].usage.used),
                    blob_bytes: cached[layer].blob_bytes,
                    pace_ns_per_byte: self.layout.spec.device.pace_ns_per_byte(),
                },
            };
            step.layer(&program.layers[index], supply)?;
        }

        if self.layout.stages_residual() {
            let to = self.staging + staging.residual;
            step.push(Transfer::new(to, residual.addr, residual_bytes));
        }
        let (batch, mut staged_logits) = (step.batch.clone(), 0);
        if self.layout.has_head() {
            staged_logits = self.lower_head(&mut step, &shape.outputs)?;
        }
        let context = Context { scratch: step.scratch(), exact: settings.exact };
        Ok(Lowered {
            context,
            frame_bytes: step.frame_bytes(),
            staged_logits,
            actions: step.actions,
            errands: step.errands,
            batch,
            commits: step.commits,
            journal_bytes: step.journal_bytes,
        })
    }

    fn line(&self) -> Line {
        let mut line = self.layout.line;
        line.mailbox += self.staging;
        line.desk += self.pool;
        line
    }

    fn lower_head(&self, step: &mut Lowering, outputs: &[Range<usize>]) -> Result<usize> {
        let (program, residual) = (&self.layout.program, step.residual);
        let (width, mut staged) = (program.vocabulary(), 0);
        for rows in gather_outputs(step, outputs) {
            for first in rows.clone().step_by(HEAD_ROWS) {
                let count = HEAD_ROWS.min(rows.end - first);
                if staged + count > HEAD_ROWS {
                    step.act(Action::CollectLogits { rows: std::mem::take(&mut staged) });
                }
                (step.batch.rows, step.residual) = (count, residual.skip(first));
                step.layer(&program.head, Supply::Resident)?;
                let logits = step.rows(View { value: program.logits, start: 0, width })?;
                let to = self.staging + self.layout.staging.logits + (staged * width * 4) as u64;
                step.push(Transfer::new(to, logits.addr, count * width * 4));
                staged += count;
            }
        }
        Ok(staged)
    }
}

/// Moves each lone output row up to the outputs before it, so that the output layer reads its
/// weights once for them all. Returns the runs of rows that then hold the outputs, in order.
fn gather_outputs(step: &mut Lowering, outputs: &[Range<usize>]) -> Vec<Range<usize>> {
    let (residual, mut runs) = (step.residual, Vec::<Range<usize>>::new());
    for rows in outputs.iter().filter(|rows| !rows.is_empty()) {
        match runs.last_mut() {
            Some(last) if last.end == rows.start => last.end = rows.end,
            Some(last) if rows.len() == 1 => {
                let [to, from] = [last.end, rows.start].map(|row| residual.skip(row).addr);
                step.push(Transfer::new(to, from, residual.width as usize * 4));
                last.end += 1;
            }
            _ => runs.push(rows.clone()),
        }
    }
    runs
}

/// Every CUDA kernel that a stage's steps can launch, by its unit.
pub fn kernels_needed(
    layout: &Layout,
    gpu: &Gpu,
) -> Result<BTreeMap<Unit, BTreeSet<&'static str>>> {
    let Layout { settings, rows_on_demand, .. } = layout;
    let mut shapes: Vec<Shape> = (1..=settings.decode_rows()).map(Shape::decode).collect();
    shapes.extend((2..=settings.attempt_rows()).last().map(|rows| Shape::attempt(rows, settings)));
    let powers = (4..16).flat_map(|power| [1 << power, 3 << (power - 1)]);
    let counts = (1..HEAD_ROWS).chain(powers).chain([*rows_on_demand, settings.chunk]);
    for rows in counts.filter(|&rows| rows <= settings.chunk) {
        let mut shape = Shape::prompt(rows, settings, layout.can_stream && rows > *rows_on_demand);
        shapes.push(shape.clone());
        shape.spans[0].first_position = 0;
        shapes.push(shape);
    }
    let pace = pace(0, 0);
    let mut units = BTreeMap::from([(pace.unit, BTreeSet::from([pace.name, Transfers::NAME]))]);
    if layout.cpu_runs_errands() {
        units.insert(Unit::new(errand::UNIT_FILE), errand::KERNEL_NAMES.into());
    }
    for shape in shapes {
        let step = Site::nowhere(layout).lower(&shape, NOWHERE)?;
        for launch in step.kernels().flat_map(|kernel| kernel.cuda(step.context, gpu)) {
            units.entry(launch.unit).or_default().insert(launch.name);
        }
    }
    Ok(units)
}
