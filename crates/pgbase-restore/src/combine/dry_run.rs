//! How a dry run finds out what would be cloned.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;

use fileclone::{Method, Support};
use pgbase_core::names::as_path;
use pgbase_core::{Error, Result, resolve_path};

use super::CopyMethod;
use super::assemble::{is_linkable, transfer_failed};
use super::file_plan::{FilePlan, Layer};
use super::input::Input;
use super::layout::Layout;
use super::report::CombinedBytes;
use crate::lock;

pub(super) struct DryRun<'a> {
    method: CopyMethod,
    layout: &'a Layout,
    /// By an input's device and a destination.
    tried: Mutex<HashMap<(u64, PathBuf), Support>>,
}

impl<'a> DryRun<'a> {
    pub fn new(method: CopyMethod, layout: &'a Layout) -> Self {
        Self { method, layout, tried: Mutex::default() }
    }

    /// Fails, as the real run would, if a forced method does not work.
    pub fn bytes_of(&self, plan: &FilePlan) -> Result<CombinedBytes> {
        let linked = self.method == CopyMethod::HardLink && is_linkable(plan);
        let (method, action, forced) = match self.method {
            _ if !plan.mended.is_empty() => {
                return Ok(CombinedBytes::with_cloned(plan.size, 0));
            }
            CopyMethod::ReadWrite => return Ok(CombinedBytes::with_cloned(plan.size, 0)),
            CopyMethod::CopyFileRange => (Method::CopyFileRange, "copy", true),
            CopyMethod::HardLink if linked => (Method::HardLink, "link", true),
            other => (Method::Clone, "clone", other == CopyMethod::Clone),
        };
        let mut cloned = 0;
        for layer in plan.layers().filter(|layer| !layer.runs.is_empty()) {
            let (destination, _) = self.layout.locate(as_path(&plan.path));
            let support = self.support(&layer.input, destination.into())?;
            if let Some(reason) = support.reason(method).filter(|_| forced) {
                let cause = io::Error::new(io::ErrorKind::Unsupported, reason);
                return Err(transfer_failed(action, &layer.input.path, destination, cause));
            }
            match support.clone_unit().filter(|_| method == Method::Clone) {
                Some(unit) => cloned += clonable(layer, unit),
                // A file whose first part cannot be cloned is copied whole.
                None if cloned == 0 => break,
                None => {}
            }
        }
        Ok(match linked {
            true => CombinedBytes { linked: plan.size, ..CombinedBytes::default() },
            false => CombinedBytes::with_cloned(plan.size, cloned),
        })
    }

    /// Tries the methods on a file of its own, in the nearest directory that exists.
    fn support(&self, input: &Input, destination: PathBuf) -> Result<Support> {
        match lock(&self.tried).entry((input.device, destination)) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(unknown) => {
                let real = resolve_path(&unknown.key().1)?;
                let directory = real.ancestors().find(|path| path.is_dir()).unwrap_or(&real);
                let support =
                    fileclone::probe_file(&input.path, directory).map_err(Error::other)?;
                Ok(unknown.insert(support).clone())
            }
        }
    }
}

fn clonable(layer: &Layer, unit: u64) -> u64 {
    let aligned = layer.runs.iter().map(|run| match run.from == run.to {
        // The base is cloned in one piece.
        true => run.len,
        false if run.from % unit != run.to % unit => 0,
        false => (run.end() - run.end() % unit).saturating_sub(run.to.next_multiple_of(unit)),
    });
    aligned.sum()
}
