//! Which backups a server's next incremental backup may build on.

use pgbase_client::ServerIdentity;

use crate::{BackupRecord, Catalog};

/// The restorable backups that lie along the server's timelines and before its position, newest
/// first. Positions cannot tell a true ancestor from a copy that stayed on its timeline, so the
/// source still has to prove each one.
///
/// The error says why there is none.
pub(crate) fn candidates<'a>(
    catalog: &'a Catalog,
    server: &ServerIdentity,
) -> Result<Vec<&'a BackupRecord>, &'static str> {
    if catalog.backups().is_empty() {
        return Err("the repository has no backup yet");
    }
    let is_in_past = |record: &&BackupRecord| lies_in_past(record, server);
    let mut ancestors: Vec<_> = catalog.backups().iter().filter(is_in_past).collect();
    if ancestors.is_empty() {
        return Err("no backup in the repository is in this server's history");
    }
    ancestors.retain(|record| catalog.is_whole(&record.id));
    if ancestors.is_empty() {
        return Err("no backup in this server's history is whole");
    }
    ancestors.reverse();
    Ok(ancestors)
}

fn lies_in_past(record: &BackupRecord, server: &ServerIdentity) -> bool {
    let since = server.history.ranges(record.start_timeline, record.start_lsn, server.position);
    let holds_the_end = |range: &pgbase_format::WalRange| {
        range.timeline == record.end_timeline && (range.start..=range.end).contains(&record.end_lsn)
    };
    record.system_identifier == server.system_identifier
        && since.is_ok_and(|ranges| ranges.iter().any(holds_the_end))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use pgbase_format::{Lsn, TimelineHistory};

    use super::*;

    /// A backup whose WAL is the 0x10 bytes from `start`, and which ended at that second.
    fn backup(id: &str, parent: Option<&str>, timeline: u32, start: u64) -> BackupRecord {
        let end_time = Timestamp::from_second(start as i64).unwrap();
        BackupRecord {
            parent: parent.map(|id| id.parse().unwrap()),
            start_lsn: Lsn(start),
            start_timeline: timeline,
            end_lsn: Lsn(start + 0x10),
            end_timeline: timeline,
            end_time,
            ..BackupRecord::example(id)
        }
    }

    fn choose(backups: Vec<BackupRecord>, position: u64) -> Result<Vec<String>, &'static str> {
        // Timeline 3 left timeline 1 at 0x48. Timeline 2 is another branch.
        let history = TimelineHistory::parse(3, b"1\t0/48\tx\n").unwrap();
        let system_identifier = BackupRecord::example("any").system_identifier;
        let server = ServerIdentity::new(system_identifier, history, Lsn(position));
        let catalog = Catalog::new(backups);
        Ok(candidates(&catalog, &server)?.iter().map(|record| record.id.to_string()).collect())
    }

    #[test]
    fn only_backups_in_the_servers_past_count_and_the_newest_comes_first() {
        let backups = vec![
            backup("full", None, 1, 0x10),
            backup("before-the-fork", Some("full"), 1, 0x30),
            backup("across-the-fork", Some("before-the-fork"), 1, 0x40),
            backup("after-the-fork", None, 1, 0x50),
            backup("other-branch", Some("full"), 2, 0x60),
            backup("ours", Some("full"), 3, 0x70),
            backup("in-the-future", Some("ours"), 3, 0x90),
        ];
        assert_eq!(choose(backups, 0x98).unwrap(), ["ours", "before-the-fork", "full"]);
    }

    #[test]
    fn each_lack_of_a_parent_has_its_reason() {
        let reason = |backups| choose(backups, 0x98).unwrap_err();
        assert!(reason(vec![]).contains("no backup yet"));
        assert!(reason(vec![backup("other", None, 2, 0x60)]).contains("is in this server's"));
        assert!(reason(vec![backup("orphan", Some("gone"), 3, 0x60)]).contains("is whole"));
    }
}
