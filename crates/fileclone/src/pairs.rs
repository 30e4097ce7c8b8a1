//! What has been learned about each pair of file systems.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use crate::Method;

/// The devices of a source and a destination.
pub(crate) type Devices = (u64, u64);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pair {
    pub clone_unit: u64,
    ruled_out: [bool; Method::COUNT],
}

impl Pair {
    pub fn rules_out(&self, method: Method) -> bool {
        self.ruled_out[method as usize]
    }
}

#[derive(Debug, Default)]
pub(crate) struct Pairs(RwLock<HashMap<Devices, Pair>>);

impl Pairs {
    pub fn get(&self, devices: Devices, clone_unit: impl FnOnce() -> u64) -> Pair {
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&devices).copied();
        known.unwrap_or_else(|| {
            let pair = Pair { clone_unit: clone_unit(), ruled_out: Default::default() };
            *self.0.write().unwrap_or_else(PoisonError::into_inner).entry(devices).or_insert(pair)
        })
    }

    pub fn rule_out(&self, devices: Devices, method: Method) {
        let mut pairs = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(pair) = pairs.get_mut(&devices) {
            pair.ruled_out[method as usize] = true;
        }
    }
}
