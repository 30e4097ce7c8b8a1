//! Takes a system call away from a program that has no option for doing without it.

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde::{Deserialize, Serialize};

use crate::Result;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Filter {
    /// As Docker's default profile does.
    RefuseIoUring,
    /// `fallocate` succeeds and does nothing.
    IgnorePreallocation,
    /// Setting `SO_RCVLOWAT` succeeds and does nothing.
    IgnoreLowWaterMark,
}

impl Filter {
    /// Applies to this thread, and to the threads and processes that it starts.
    pub fn install(self) -> Result<()> {
        let argument = |index, value: libc::c_int| {
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64)
        };
        let (call, rules, errno) = match self {
            Self::RefuseIoUring => (libc::SYS_io_uring_setup, Vec::new(), libc::EPERM),
            Self::IgnorePreallocation => (libc::SYS_fallocate, Vec::new(), 0),
            Self::IgnoreLowWaterMark => {
                let option = vec![argument(1, libc::SOL_SOCKET)?, argument(2, libc::SO_RCVLOWAT)?];
                (libc::SYS_setsockopt, vec![SeccompRule::new(option)?], 0)
            }
        };
        let filter = SeccompFilter::new(
            BTreeMap::from([(call, rules)]),
            SeccompAction::Allow,
            SeccompAction::Errno(errno as u32),
            std::env::consts::ARCH.try_into()?,
        )?;
        Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
    }
}
