//! The permanent slot of a backup.

use pgbase_core::Context;

use crate::BackupSlot;

/// Warns, when a transfer fails, of the slot that was created for it: a forgotten slot fills the
/// server's disk.
#[derive(Debug)]
pub(super) struct NewSlot {
    name: Option<String>,
    context: Context,
}

impl NewSlot {
    pub fn watch(slot: &BackupSlot, context: &Context) -> Self {
        let name = if let BackupSlot::Create(name) = slot { Some(name.clone()) } else { None };
        Self { name, context: context.clone() }
    }

    pub fn served_its_purpose(mut self) {
        self.name = None;
    }
}

impl Drop for NewSlot {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            self.context.warn(format_args!(
                "the new replication slot {name:?} stays, and holds WAL until it is used or dropped"
            ));
        }
    }
}
