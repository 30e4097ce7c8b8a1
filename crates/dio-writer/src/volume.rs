//! The choice of engine for one file system.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use crate::batch::{Admission, SyncHandle};
use crate::builder::Forced;
use crate::error::Action;
use crate::{Builder, Engine, EngineChoice, Error, Result, lock, sys};

pub(crate) struct Volume {
    pub device: u64,
    pub preallocate: bool,
    forced: bool,
    first_choice: EngineChoice,
    /// Why direct writes were given up after all.
    fallback: OnceLock<String>,
    batching: Option<Mutex<Admission>>,
}

impl Volume {
    /// Decides by looking at `file`. `no_uring` is why the ring has no io_uring, if it has none.
    pub fn choose(
        file: &File,
        path: &Path,
        device: u64,
        settings: &Builder,
        no_uring: Option<&io::Error>,
    ) -> Result<Self> {
        let (forced, capabilities) = (settings.forced, sys::probe(file));
        let batch_after = settings.batch_after.filter(|_| sys::can_sync_file_system(file));
        let try_direct = || sys::set_direct(file, true).and_then(|()| sys::set_direct(file, false));
        let (engine, reason) = if let Some(Forced { engine, by }) = forced {
            if engine != Engine::Buffered {
                try_direct().map_err(|cause| Error::file(Action::Direct, path, cause))?;
            }
            (engine, format!("forced by {by}"))
        } else if let Some(reason) = capabilities.against_direct {
            (Engine::Buffered, reason.to_owned())
        } else if let Err(error) = try_direct() {
            (Engine::Buffered, format!("O_DIRECT was refused: {error}"))
        } else if let Some(error) = no_uring {
            (Engine::Threads, format!("io_uring is unavailable: {error}"))
        } else {
            (Engine::Uring, "direct I/O and io_uring are available".to_owned())
        };
        Ok(Self {
            device,
            preallocate: capabilities.preallocate || engine != Engine::Buffered,
            forced: forced.is_some(),
            first_choice: EngineChoice { engine, reason, path: path.to_owned() },
            fallback: OnceLock::new(),
            batching: batch_after.map(|singles| Admission::after(singles).into()),
        })
    }

    /// Returns the sync handle of the batch that a small file joins, if any. Call it before writing.
    pub fn batch_for(&self, file: &File, name: &Path) -> Option<Arc<SyncHandle>> {
        lock(self.batching.as_ref()?).admit(file, name)
    }

    pub fn is_direct(&self) -> bool {
        self.first_choice.engine != Engine::Buffered && self.fallback.get().is_none()
    }

    /// Goes buffered from here on, unless the engine was forced; says whether it did.
    pub fn fall_back(&self, what: &str, cause: &io::Error) -> bool {
        if !self.forced && self.is_direct() {
            self.fallback.get_or_init(|| format!("{what}: {cause}"));
        }
        !self.forced
    }

    pub fn choice(&self) -> EngineChoice {
        let first = self.first_choice.clone();
        match self.fallback.get() {
            Some(reason) => {
                EngineChoice { engine: Engine::Buffered, reason: reason.clone(), ..first }
            }
            None => first,
        }
    }
}
