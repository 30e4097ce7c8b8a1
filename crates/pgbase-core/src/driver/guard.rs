//! Notices a stage that would leave an unusable backup, which its manifest would then vouch for.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, Result, Tee};

use crate::{Archive, StageError, lock, names};

const NEEDED: [&str; 3] = [names::LABEL, names::CONTROL_FILE, names::VERSION_FILE];

/// Puts `stages` ahead of `next`. Finishing the result fails unless they finished `next` too and,
/// with `check`, passed on the needed files that they were given.
pub(super) fn around(
    archive: Archive,
    check: bool,
    next: Box<dyn MemberSink>,
    stages: impl FnOnce(Box<dyn MemberSink>) -> Result<Box<dyn MemberSink>>,
) -> Result<Box<dyn MemberSink>> {
    let needed: &[_] = if check && archive == Archive::Base { &NEEDED } else { &[] };
    let passed_on = Arc::default();
    let watch = |side, chain| -> Box<dyn MemberSink> {
        let passed_on = Arc::clone(&passed_on);
        let watcher = NeededFileWatcher { side, archive, needed, seen: Vec::new(), passed_on };
        Box::new(Tee::new(chain, Box::new(watcher)))
    };
    Ok(watch(Side::Ahead, stages(watch(Side::Behind, next))?))
}

enum Side {
    Ahead,
    Behind,
}

/// Notes the needed files that pass on one side of the stages. It is finished after what follows it.
struct NeededFileWatcher {
    side: Side,
    archive: Archive,
    needed: &'static [&'static str],
    seen: Vec<&'static str>,
    /// What was seen behind the stages, once the chain there is finished.
    passed_on: Arc<Mutex<Option<Vec<&'static str>>>>,
}

impl MemberSink for NeededFileWatcher {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let name = self.needed.iter().find(|name| member.path() == name.as_bytes());
        let is_news = |name: &&&str| member.kind() == MemberKind::File && !self.seen.contains(name);
        self.seen.extend(name.filter(is_news));
        Ok(())
    }

    fn data(&mut self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn data_from(&mut self, _: &File, _: Range<u64>) -> Result<()> {
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let Self { side, archive, seen, passed_on, .. } = *self;
        let mut passed_on = lock(&passed_on);
        match (side, &*passed_on) {
            (Side::Behind, _) => *passed_on = Some(seen),
            (Side::Ahead, None) => return Err(StageError::Unfinished { archive }.into()),
            (Side::Ahead, Some(passed_on)) => {
                if let Some(name) = seen.iter().find(|name| !passed_on.contains(name)) {
                    return Err(StageError::DroppedNeededFile { path: name.into() }.into());
                }
            }
        }
        Ok(())
    }
}
