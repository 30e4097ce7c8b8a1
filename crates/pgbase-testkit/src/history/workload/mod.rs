//! Making random changes. What exists is read from the catalogs, so that a workload can go on in a
//! promoted standby or a restored backup.

mod databases;
mod tables;

use std::collections::HashSet;

use super::{Change, Dice, Effect, SqlClient, Steps};
use crate::Cluster;

/// Fills a cluster, and changes it.
#[derive(Debug)]
pub struct Workload {
    dice: Dice,
    steps: Steps,
    /// How many rows the largest table starts with. Other amounts follow from it.
    scale: usize,
    names_used: usize,
    /// While `COPY` is to avoid them: the tables that vacuum may have truncated.
    vacuumed: Option<HashSet<String>>,
    effects: Vec<Effect>,
}

impl Workload {
    /// Creates the first tables in a new cluster, the largest with `scale` rows.
    #[track_caller]
    pub fn start(cluster: &Cluster, scale: usize, dice: Dice, steps: Steps) -> Self {
        let mut workload =
            Self { dice, steps, scale, names_used: 0, vacuumed: None, effects: Vec::new() };
        let client = &mut SqlClient::connect(cluster, "postgres");
        for (logged, rows) in [(true, scale), (true, scale / 2), (false, scale / 15)] {
            workload.create_table(client, "", logged, rows);
        }
        workload
    }

    /// Makes a change, unless the cluster has nothing to make it to.
    #[track_caller]
    pub fn apply(&mut self, cluster: &Cluster, change: Change) -> Vec<Effect> {
        self.effects.clear();
        let client = &mut SqlClient::connect(cluster, "postgres");
        match change {
            Change::CreateDatabase => self.create_database(cluster, client),
            Change::OutliveTemplate => self.outlive_template(cluster, client),
            Change::ReplaceDatabase => self.replace_database(cluster, client),
            Change::DropDatabase => self.drop_any_database(client),
            Change::MoveDatabase => self.move_database(client),
            Change::CreateTablespace => self.create_tablespace(cluster, client),
            Change::CreateInPlaceTablespace => self.create_in_place_tablespace(client),
            Change::DropTablespace => self.drop_tablespace(client),
            Change::Checkpoint => self.run(client, "CHECKPOINT"),
            // A database cannot move to a tablespace in which it has a table, so only the tables
            // of `postgres`, which stays, go elsewhere.
            Change::MoveTable | Change::HalveAndCopy => self.change_table(client, change),
            _ => {
                let others = databases::others(client);
                if others.is_empty() || self.dice.chance(85) {
                    self.change_table(client, change);
                } else {
                    let database = self.dice.pick(&others);
                    self.change_table(&mut SqlClient::connect(cluster, database), change);
                }
            }
        }
        std::mem::take(&mut self.effects)
    }

    /// From now on, adds rows by `INSERT` to any table that is vacuumed from now on.
    pub(super) fn avoid_copy_after_truncation(&mut self) {
        self.vacuumed = Some(HashSet::new());
    }

    /// A name that no branch of the history has used, and that sorts after those.
    fn name(&mut self, prefix: &str) -> String {
        self.names_used += 1;
        format!("{prefix}_{:03}", self.names_used)
    }

    #[track_caller]
    fn run(&mut self, client: &mut SqlClient, sql: &str) {
        self.steps.note(format!("  {}: {sql}", client.database()));
        self.effects.push(Effect::Changed(client.database().into()));
        client.rows(sql);
    }
}
