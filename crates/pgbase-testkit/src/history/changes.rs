//! What happens to the cluster between backups.

use super::{Dice, run_each};
use crate::Cluster;

#[derive(Clone, Copy, Debug)]
pub(super) enum Change {
    Update,
    Delete,
    Insert,
    Copy,
    Vacuum,
    /// Deletes the last rows, and has vacuum give their pages back.
    Shrink,
    ShrinkAndRegrow,
    /// Leaves empty pages where the last backup has rows.
    HalveAndCopy,
    Truncate,
    Rewrite,
    CreateTable,
    DropTable,
    MoveTable,
    ToggleLogging,
    CreateDatabase,
    DropDatabase,
    MoveDatabase,
    CreateTablespace,
}

impl Change {
    /// Every kind, shuffled. Those that keep most of a file, so that it is sent in part, come often.
    pub fn deck(dice: &mut Dice) -> Vec<Self> {
        use Change::*;
        let mut deck = [Update, Update, Delete, Insert, Copy, Copy, Vacuum, Shrink].repeat(3);
        deck.extend([ShrinkAndRegrow, ShrinkAndRegrow, Truncate, Rewrite, ToggleLogging]);
        deck.extend([CreateTable, CreateTable, DropTable, MoveTable, MoveTable]);
        deck.extend([CreateDatabase, DropDatabase, MoveDatabase, CreateTablespace]);
        for last in (1..deck.len()).rev() {
            deck.swap(last, dice.below(last + 1));
        }
        deck
    }

    pub fn makes_checkpoint(self) -> bool {
        matches!(self, Self::CreateDatabase | Self::DropDatabase | Self::MoveDatabase)
    }
}

struct Table {
    database: String,
    name: String,
    /// Rows are numbered from 1, and none has a higher number than this.
    top: usize,
    logged: bool,
    /// Vacuum may have truncated it since the last backup.
    vacuumed: bool,
}

impl Table {
    fn insert(&mut self, rows: usize) -> String {
        self.top += rows;
        let (first, last) = (self.top - rows + 1, self.top);
        format!("INSERT INTO {} (id) SELECT generate_series({first}, {last})", self.name)
    }

    fn copy(&mut self, rows: usize) -> String {
        self.top += rows;
        format!("COPY {} (id) FROM PROGRAM 'seq {} {}'", self.name, self.top - rows + 1, self.top)
    }

    fn vacuum(&mut self) -> String {
        self.vacuumed = true;
        format!("VACUUM (FREEZE, INDEX_CLEANUP ON) {}", self.name)
    }

    fn shrink(&mut self, cluster: &Cluster, percent: usize) {
        let (name, vacuum) = (self.name.clone(), self.vacuum());
        let length = || -> usize {
            let query = format!("SELECT pg_relation_size('{name}') / 8192");
            cluster.sql_in(&self.database, &query).parse().expect("a number of blocks")
        };
        // By position, since updates move rows of any number to the end.
        let kept = length() * (100 - percent) / 100;
        let delete = format!("DELETE FROM {name} WHERE ctid >= '({kept},0)'");
        run(cluster, &self.database, &[delete, vacuum]);
        assert!(length() <= kept, "vacuum did not truncate {name}");
    }
}

pub(super) struct Workload {
    dice: Dice,
    copy_after_truncation: bool,
    tables: Vec<Table>,
    /// Those that may be dropped or moved.
    databases: Vec<String>,
    tablespaces: Vec<String>,
    names_used: usize,
}

/// The first tables are never dropped, and get most of the changes.
const BUSY_TABLES: usize = 2;

impl Workload {
    pub fn start(cluster: &Cluster, dice: Dice, copy_after_truncation: bool) -> Self {
        let mut workload = Self {
            dice,
            copy_after_truncation,
            tables: Vec::new(),
            databases: Vec::new(),
            tablespaces: vec!["pg_default".into()],
            names_used: 0,
        };
        let space = workload.create_tablespace(cluster);
        workload.create_table(cluster, "postgres", "pg_default", true, 30_000);
        workload.create_table(cluster, "postgres", &space, true, 15_000);
        workload.create_table(cluster, "postgres", &space, false, 2000);
        workload.create_table(cluster, "postgres", "pg_default", true, 2000);
        workload.create_database(cluster);
        workload.backed_up();
        workload
    }

    pub fn backed_up(&mut self) {
        self.tables.iter_mut().for_each(|table| table.vacuumed = false);
    }

    pub fn apply(&mut self, cluster: &Cluster, change: Change, has_standby: bool) {
        match change {
            Change::CreateTable => {
                let database = self.dice.pick(&self.tables).database.clone();
                let (logged, rows) = (self.dice.below(3) > 0, self.dice.below(5000));
                self.create_table(cluster, &database, "pg_default", logged, rows);
            }
            Change::DropTable if self.tables.len() > BUSY_TABLES => {
                let index = BUSY_TABLES + self.dice.below(self.tables.len() - BUSY_TABLES);
                let table = self.tables.remove(index);
                run(cluster, &table.database, &[format!("DROP TABLE {}", table.name)]);
            }
            Change::CreateDatabase => self.create_database(cluster),
            Change::DropDatabase => {
                let name = self.databases.remove(self.dice.below(self.databases.len()));
                self.tables.retain(|table| table.database != name);
                run(cluster, "postgres", &[format!("DROP DATABASE {name}")]);
            }
            Change::MoveDatabase => {
                let name = self.databases.first().map_or("template1", String::as_str);
                let query = format!(
                    "SELECT min(spcname::text) FROM pg_tablespace t, pg_database
                     WHERE datname = '{name}' AND t.oid <> dattablespace AND spcname <> 'pg_global'"
                );
                let space = cluster.sql(&query);
                run(
                    cluster,
                    "postgres",
                    &[format!("ALTER DATABASE {name} SET TABLESPACE {space}")],
                );
            }
            // A standby on the same machine would write into the same directory.
            Change::CreateTablespace if has_standby => {}
            Change::CreateTablespace => {
                let space = self.create_tablespace(cluster);
                self.create_table(cluster, "postgres", &space, true, 500);
            }
            Change::DropTable => {}
            _ => self.change_table(cluster, change),
        }
    }

    fn change_table(&mut self, cluster: &Cluster, change: Change) {
        let dice = &mut self.dice;
        // A new file is sent whole, so the first table keeps its own throughout.
        let index = match change {
            Change::Truncate | Change::Rewrite => 1 + dice.below(self.tables.len() - 1),
            Change::ToggleLogging => self.tables.len() - 1,
            // A database cannot move to a tablespace in which it has a table already.
            Change::MoveTable => 1,
            Change::HalveAndCopy => 0,
            _ if dice.below(4) > 0 => dice.below(BUSY_TABLES),
            _ => dice.below(self.tables.len()),
        };
        let table = &mut self.tables[index];
        let name = table.name.clone();
        let scattered = format!("id % {} = {}", 200 + dice.below(2000), dice.below(200));
        let rows = 500 + dice.below(6000);
        let may_copy = self.copy_after_truncation;
        let statements = match change {
            Change::Update => {
                let first = dice.below(table.top + 1);
                let run = format!("id BETWEEN {first} AND {}", first + dice.below(500));
                vec![format!("UPDATE {name} SET version = version + 1 WHERE {scattered} OR {run}")]
            }
            Change::Delete => vec![format!("DELETE FROM {name} WHERE {scattered}")],
            Change::Copy if may_copy || !table.vacuumed => vec![table.copy(rows)],
            Change::Insert | Change::Copy => vec![table.insert(rows)],
            Change::Vacuum => vec![table.vacuum()],
            Change::Shrink => return table.shrink(cluster, 15 + dice.below(25)),
            Change::ShrinkAndRegrow => {
                table.shrink(cluster, 15 + dice.below(25));
                vec![if may_copy { table.copy(rows) } else { table.insert(rows) }]
            }
            Change::HalveAndCopy => {
                table.shrink(cluster, 50);
                vec![table.copy(4000)]
            }
            Change::Truncate => {
                table.top = 0;
                vec![format!("TRUNCATE {name}"), table.insert(rows)]
            }
            Change::Rewrite => vec![format!("VACUUM FULL {name}")],
            Change::MoveTable => {
                let query = format!(
                    "SELECT coalesce(min(tablespace::text), 'pg_default') FROM pg_tables
                     WHERE tablename = '{name}'"
                );
                let now = cluster.sql(&query);
                let others: Vec<_> = self.tablespaces.iter().filter(|s| **s != now).collect();
                vec![format!("ALTER TABLE {name} SET TABLESPACE {}", dice.pick(&others))]
            }
            Change::ToggleLogging => {
                table.logged = !table.logged;
                vec![format!(
                    "ALTER TABLE {name} SET {}LOGGED",
                    if table.logged { "" } else { "UN" }
                )]
            }
            _ => unreachable!("{change:?} is not about one table"),
        };
        run(cluster, &table.database, &statements);
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names_used += 1;
        format!("{prefix}_{}", self.names_used)
    }

    fn create_table(
        &mut self,
        cluster: &Cluster,
        database: &str,
        tablespace: &str,
        logged: bool,
        rows: usize,
    ) {
        let name = self.name("table");
        // Outside the first database, tables stay with theirs, so that it can move.
        let place =
            if database == "postgres" { format!("TABLESPACE {tablespace}") } else { String::new() };
        let create = format!(
            "CREATE {} TABLE {name} (id int PRIMARY KEY, version int DEFAULT 0, \
             filler char(100) DEFAULT '{name}') {place}",
            if logged { "" } else { "UNLOGGED" },
        );
        let mut table = Table { database: database.into(), name, top: 0, logged, vacuumed: false };
        run(cluster, database, &[create, table.insert(rows), table.vacuum()]);
        self.tables.push(table);
    }

    fn create_database(&mut self, cluster: &Cluster) {
        let name = self.name("database");
        let strategy = self.dice.pick(&["wal_log", "file_copy"]);
        let space = self.dice.pick(&self.tablespaces);
        let create = format!("CREATE DATABASE {name} STRATEGY {strategy} TABLESPACE {space}");
        run(cluster, "postgres", &[create]);
        self.create_table(cluster, &name, "pg_default", true, 3000);
        self.databases.push(name);
    }

    fn create_tablespace(&mut self, cluster: &Cluster) -> String {
        let name = self.name("space");
        println!("  CREATE TABLESPACE {name}");
        cluster.create_tablespace(&name);
        self.tablespaces.push(name.clone());
        name
    }
}

fn run(cluster: &Cluster, database: &str, statements: &[String]) {
    println!("  {database}: {}", statements.join("; "));
    run_each(cluster, database, statements);
}
